#include "conv/cpu_states.h"

#include "conv/states.h"
#include "runtime/threads.h"

namespace tegula::conv {
namespace {

template <class Job>
void run_job(const Job& job) {
  parallel_for(job.items(), 20.0 * job.items() * job.p.channels, [&](int64_t task, int /*thread*/) {
    const auto item = static_cast<int>(task);
    if (!job.has_work(item)) return;
    for (int channel = 0; channel < job.p.channels; ++channel) job.run(item, channel);
  });
}

}  // namespace

void write_final_states(const Problem& p) { run_job(FinalStates{p}); }
void write_state_gradients(const BackwardProblem& p) { run_job(StateGradients{p}); }
void step_each_channel(const StepProblem& p) { run_job(Step{p}); }

}  // namespace tegula::conv
