// A load at a looked-up index keeps its whole loop scalar. These limit what that costs.
#pragma once

#include "codegen/codegen.h"

namespace flyback::codegen::cpu {

/// Loop fission pays where much arithmetic follows the lanes' gathers. This gives those, or none.
std::vector<Scalar> gathers_worth_a_loop(const Printer& out, std::span<const Scalar> roots);

/// Within a `for_each_piece` of up to `slots` lanes, loads them into arrays and binds them to
/// those.
void gather_piece(Printer& out, const std::vector<Scalar>& gathers, int64_t slots);

/// In a loop that stays scalar, a `where` may as well skip a gather that it does not choose, as for
/// most elements of `x[mask] = y`.
void branch_around_gathers(Printer& out, std::span<const Scalar> roots);

}  // namespace flyback::codegen::cpu
