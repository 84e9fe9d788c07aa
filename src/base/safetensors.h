// The safetensors container, which holds `.fly` files and the command line's inputs and outputs.
#pragma once

#include <map>
#include <vector>

#include "base/dtype.h"
#include "base/file.h"

namespace flyback {

/// A contiguous tensor in host memory.
struct StoredTensor {
  std::string name;
  DType dtype = DType::U8;
  std::vector<int64_t> shape;
  Bytes data;
};

struct Safetensors {
  std::map<std::string, std::string> metadata;
  std::vector<StoredTensor> tensors;

  const StoredTensor* find(std::string_view name) const;
};

/// Its errors say what is wrong with "it".
Safetensors parse_safetensors(const Bytes& file);
/// `kind` is what the file is expected to be, for messages.
Safetensors read_safetensors(const std::string& path, std::string_view kind = "safetensors");

/// The tensors follow each other in order, from a multiple of `kDataAlignment` in the file.
void write_safetensors(const std::string& path, const Safetensors& content);
inline constexpr int64_t kDataAlignment = 256;

}  // namespace flyback
