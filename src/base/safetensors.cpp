#include "base/safetensors.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/util.h"

namespace flyback {
namespace {

using nlohmann::json;

StoredTensor read_tensor(const std::string& name, const json& entry, const Bytes& data) {
  const std::string code = entry.at("dtype");
  const std::optional<DType> dtype = find_dtype(&DTypeTraits::safetensors, code);
  if (!dtype) fail("the tensor '{}' has the unsupported dtype {}", name, code);
  const std::vector<int64_t> shape = entry.at("shape");
  uint64_t bytes = bytes_of(*dtype);
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      fail("the tensor '{}' has an impossible shape", name);
    }
  }
  const auto [begin, end] = entry.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
  if (end > data.view.size()) fail("it is truncated");
  if (begin > end || end - begin != bytes) fail("the tensor '{}' does not fill its bytes", name);
  return {name, *dtype, shape, data.slice(begin, bytes)};
}

Safetensors parse(const Bytes& file) {
  uint64_t header_bytes = 0;
  const size_t start = sizeof header_bytes;
  if (file.view.size() <= start || file.view[start] != '{') {
    fail("it does not start with a safetensors header");
  }
  std::memcpy(&header_bytes, file.view.data(), start);
  if (header_bytes > file.view.size() - start) fail("it is truncated");
  const json header = json::parse(file.view.substr(start, header_bytes));
  const Bytes data = file.slice(start + header_bytes, std::string_view::npos);
  Safetensors content;
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") {
      content.tensors.push_back(read_tensor(name, entry, data));
    } else if (!entry.is_null()) {
      entry.get_to(content.metadata);
    }
  }
  return content;
}

}  // namespace

const StoredTensor* Safetensors::find(std::string_view name) const {
  const auto found = std::ranges::find(tensors, name, &StoredTensor::name);
  return found == tensors.end() ? nullptr : &*found;
}

Safetensors read_safetensors(const std::string& path, std::string_view kind) {
  const Bytes file = map_file(path);
  try {
    return parse(file);
  } catch (const Error& error) {
    fail("{} is not a valid {} file: {}", path, kind, error.what());
  } catch (const json::exception&) {
    fail("{} is not a valid {} file: its header is malformed", path, kind);
  }
}

void write_safetensors(const std::string& path, const Safetensors& content) {
  json header = json::object();
  if (!content.metadata.empty()) header["__metadata__"] = content.metadata;
  std::vector<std::string_view> pieces(2);
  size_t offset = 0;
  for (const StoredTensor& tensor : content.tensors) {
    const size_t end = offset + tensor.data.view.size();
    header[tensor.name] = {{"dtype", traits(tensor.dtype).safetensors},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, end}}};
    pieces.push_back(tensor.data.view);
    offset = end;
  }
  std::string written = header.dump();
  const int64_t start = sizeof(uint64_t);
  const uint64_t header_bytes = round_up(start + std::ssize(written), kDataAlignment) - start;
  written.resize(header_bytes, ' ');
  pieces[0] = {reinterpret_cast<const char*>(&header_bytes), sizeof header_bytes};
  pieces[1] = written;
  write_file(path, pieces);
}

}  // namespace flyback
