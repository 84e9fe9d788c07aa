#pragma once

#include "base/file.h"
#include "base/target.h"

namespace flyback {

/// These bytes at an address that kernels can read from: in place if that is one, else as a copy.
inline Bytes aligned(const Bytes& bytes) {
  if (reinterpret_cast<uintptr_t>(bytes.view.data()) % kVectorBytes == 0) return bytes;
  Bytes copy = Bytes::zeros(bytes.view.size());
  bytes.view.copy(const_cast<char*>(copy.view.data()), bytes.view.size());
  release_pages(bytes);
  return copy;
}

}  // namespace flyback
