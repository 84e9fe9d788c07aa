// What the kernels of `kernels/cpu/` support. The tiled GEMM takes all that the skinny one does
// not.
#pragma once

#include "select/families/families.h"

namespace flyback::select {

Refusal cpu_skinny_refusal(const GemmProblem& problem);
Refusal cpu_attention_refusal(const AttentionProblem& problem);

}  // namespace flyback::select
