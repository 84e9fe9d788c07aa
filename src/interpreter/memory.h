// The buffers of one launch of a scheduled kernel, with checks on every access.
#pragma once

#include "interpreter/steps.h"
#include "loops/module.h"

namespace flyback::interpreter {

class Memory {
 public:
  /// The frame has the addresses of `given`. Other buffers live only in the launch.
  Memory(const loops::Module& module, const std::vector<loops::BufferId>& given,
         const std::vector<loops::Store>& stores, const Frame& frame);

  Number read(loops::BufferId buffer, int64_t offset);
  /// Reads see it only after `commit`.
  void write(loops::BufferId buffer, int64_t offset, const Number& number);
  void commit();
  /// What follows runs after all that came before, so it races with none of it.
  void barrier();

  /// Whoever makes the accesses now. It is an error if one thread reads an element that another
  /// writes. An element that several write differently becomes poison.
  int64_t thread = 0;
  static constexpr int64_t kManyThreads = -1;

 private:
  struct Touches {
    std::optional<int64_t> reader, writer;
    Number written = {};
  };
  struct Buffer {
    void* address = nullptr;
    int64_t elements = 0;
    std::vector<uint64_t> own = {};
    std::vector<Touches> touches = {};  ///< For each element, if the kernel writes the buffer.
  };
  struct Write {
    loops::BufferId buffer;
    int64_t offset;
    Number number;
  };

  /// Returns whether another thread has written the element.
  bool touch(loops::BufferId buffer, int64_t offset, bool writes);

  const loops::Module& module_;
  std::unordered_map<loops::BufferId, Buffer> buffers_;
  std::vector<Write> pending_;
};

}  // namespace flyback::interpreter
