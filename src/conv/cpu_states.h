// The jobs of states.h on a CPU. They are scalar, so one copy serves every instruction set.
#pragma once

#include "conv/problem.h"

namespace tegula::conv {

void write_final_states(const Problem& p);
void write_state_gradients(const BackwardProblem& p);
void step_each_channel(const StepProblem& p);

}  // namespace tegula::conv
