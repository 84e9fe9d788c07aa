// The dtypes of MX and NVFP4 tensors: e8m0, and pairs of e2m1. The graph holds both as uint8.
#pragma once

#include "import/call.h"

namespace flyback::import {

/// Whether it is the export schema's code for either.
bool is_held_as_bytes(int dtype_code);

/// Refuses a call that would compute with their bytes, and decodes an e8m0 that is cast to a float.
/// `codes` are the dtypes of the call's tensors: its arguments, and then its results.
void check_bytes(std::string_view name, std::string_view overload, const std::vector<int>& codes,
                 std::vector<std::pair<std::string, Argument>>& arguments);

/// Codes [rows, K] in float8, or [rows, K / 2] in pairs of e2m1, times a scale for each block along
/// K. The scales are e8m0 or e4m3, maybe in cuBLAS's swizzled tiles. bfloat16 holds each product.
Value microscaled(Value codes, Value scales, int64_t block, bool is_swizzled);

}  // namespace flyback::import
