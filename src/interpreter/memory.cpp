#include "interpreter/memory.h"

#include "base/error.h"
#include "interpreter/elements.h"

namespace flyback::interpreter {

using loops::BufferId;

Memory::Memory(const loops::Module& module, const std::vector<BufferId>& given,
               const std::vector<loops::Store>& stores, const Frame& frame)
    : module_(module) {
  const auto elements = [&](BufferId id) { return frame.value_of(module.buffers[id].elements); };
  for (size_t i = 0; i < given.size(); ++i)
    buffers_[given[i]] = {frame.buffers[i], elements(given[i])};
  for (const loops::Store& store : stores) {
    const auto [entry, is_own] = buffers_.try_emplace(store.buffer);
    Buffer& buffer = entry->second;
    buffer.elements = elements(store.buffer);
    buffer.touches.resize(buffer.elements);
    if (!is_own) continue;
    buffer.own.resize(buffer.elements);
    buffer.address = buffer.own.data();
  }
}

bool Memory::touch(BufferId id, int64_t offset, bool writes) {
  Buffer& buffer = buffers_.at(id);
  if (offset < 0 || offset >= buffer.elements)
    ensure(false, "a kernel reaches {}[{}], of {}", module_.name(id), offset, buffer.elements);
  if (buffer.touches.empty()) return false;
  auto& [reader, writer, written] = buffer.touches[offset];
  const auto is_other = [&](const std::optional<int64_t>& earlier) {
    return earlier && (*earlier != thread || thread == kManyThreads);
  };
  const bool overwrites = is_other(writer);
  if (is_other(writes ? reader : writer))
    ensure(false, "threads race for {}[{}]", module_.name(id), offset);
  if (writes) writer = thread;
  if (!writes) reader = is_other(reader) ? kManyThreads : thread;
  return overwrites;
}

Number Memory::read(BufferId buffer, int64_t offset) {
  touch(buffer, offset, false);
  return read_element(buffers_.at(buffer).address, offset, module_.buffers[buffer].dtype);
}

void Memory::write(BufferId buffer, int64_t offset, const Number& number) {
  // What only checks is stored nowhere, so any number of threads may store it.
  const loops::Buffer& held = module_.buffers[buffer];
  if (held.place == loops::Buffer::Place::Nowhere)
    return pending_.push_back({buffer, offset, number});
  const bool overwrites = touch(buffer, offset, true);
  Number& written = buffers_.at(buffer).touches[offset].written;
  written = overwrites && written != number ? poison(held.dtype) : number;
  pending_.push_back({buffer, offset, written});
}

void Memory::commit() {
  for (const auto& [buffer, offset, number] : pending_) {
    const Buffer& to = buffers_.at(buffer);
    if (offset < to.elements)
      write_element(to.address, offset, module_.buffers[buffer].dtype, number);
  }
  pending_.clear();
}

void Memory::barrier() {
  commit();
  for (auto& [id, buffer] : buffers_) std::ranges::fill(buffer.touches, Touches());
}

}  // namespace flyback::interpreter
