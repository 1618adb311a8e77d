// The jobs of states.h on a CPU. They are scalar, so one copy serves every instruction set.
#pragma once

#include "conv/problem.h"

namespace tegula::conv {

void write_final_states(const Problem& p);
void write_state_gradients(const BackwardProblem& p);

extern const Kernel<StepProblem> step_cpu;

}  // namespace tegula::conv
