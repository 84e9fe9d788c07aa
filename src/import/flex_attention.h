// `flex_attention`, whose `score_mod` and `mask_mod` are graphs over single numbers.
#pragma once

#include "import/call.h"

namespace flyback::import {

/// A graph nested in a call.
struct Subgraph {
  std::vector<Expected> inputs;
  std::function<Arguments(const Arguments&)> run;
};

/// As in eager PyTorch, the block mask counts only by its `mask_mod`.
void flex_attention(Call& call, const Subgraph& score_mod, const Subgraph& mask_mod);

}  // namespace flyback::import
