#include "base/safetensors.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/limits.h"
#include "base/util.h"

namespace flyback {
namespace {

std::vector<int64_t> read_counts(const std::string& name, const Json& list) {
  std::vector<int64_t> counts = list;
  if (std::ranges::any_of(counts, [](int64_t count) { return count < 0; }))
    fail("the tensor '{}' has an impossible shape or place", name);
  return counts;
}

StoredTensor read_tensor(const std::string& name, const Json& entry, const Bytes& data) {
  const std::string code = entry.at("dtype");
  const std::optional<DType> dtype = find_dtype(&DTypeTraits::safetensors, code);
  if (!dtype) fail("the tensor '{}' has the unsupported dtype {}", name, code);
  const std::vector<int64_t> shape = read_counts(name, entry.at("shape")),
                             place = read_counts(name, entry.at("data_offsets"));
  int64_t bytes = bytes_of(*dtype);
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes))
      fail("the tensor '{}' has an impossible shape", name);
  }
  if (place.size() != 2 || place[1] - place[0] != bytes)
    fail("the tensor '{}' does not fill its bytes", name);
  if (place[1] > std::ssize(data.view)) fail("it is truncated");
  return {name, *dtype, shape, data.slice(place[0], bytes)};
}

void check_tensors_tile(const std::vector<StoredTensor>& tensors, std::string_view data) {
  auto places = mapped(tensors, [&](const StoredTensor& tensor) {
    return std::pair(tensor.data.view.data() - data.data(), std::ssize(tensor.data.view));
  });
  std::ranges::sort(places);
  int64_t end = 0;
  for (const auto& [start, bytes] : places) {
    if (start != end) fail("its tensors overlap or leave gaps");
    end += bytes;
  }
  if (end != std::ssize(data)) fail("it has {} bytes after its end", std::ssize(data) - end);
}

}  // namespace

Safetensors parse_safetensors(const Bytes& file) {
  uint64_t header_bytes = 0;
  const size_t start = sizeof header_bytes;
  if (file.view.empty()) fail("it is empty");
  if (file.view.starts_with("PK\3\4") && file.view.substr(0, start + 1).back() != '{')
    fail("it is a zip archive, such as a .pt2 or .npz file");
  if (file.view.size() <= start) fail("it is truncated");
  if (file.view[start] != '{') fail("it does not start with a safetensors header");
  std::memcpy(&header_bytes, file.view.data(), start);
  if (header_bytes > file.view.size() - start) fail("it is truncated");
  const Bytes data = file.slice(start + header_bytes, std::string_view::npos);
  Safetensors content;
  try {
    const Json header = parse_json(file.view.substr(start, header_bytes));
    for (const auto& [name, entry] : header.items()) {
      if (name != "__metadata__") {
        content.tensors.push_back(read_tensor(name, entry, data));
      } else if (!entry.is_null()) {
        entry.get_to(content.metadata);
      }
    }
  } catch (const Json::exception&) {
    fail("its header is malformed");
  }
  check_tensors_tile(content.tensors, data.view);
  return content;
}

const StoredTensor* Safetensors::find(std::string_view name) const {
  const auto found = std::ranges::find(tensors, name, &StoredTensor::name);
  return found == tensors.end() ? nullptr : &*found;
}

Safetensors read_safetensors(const std::string& path, std::string_view kind) {
  const Bytes file = map_file(path);
  try {
    return parse_safetensors(file);
  } catch (const Error& error) {
    fail("{} is not a valid {} file: {}", path, kind, error.what());
  }
}

void write_safetensors(const std::string& path, const Safetensors& content) {
  Json header = Json::object();
  if (!content.metadata.empty()) header["__metadata__"] = content.metadata;
  std::vector<Bytes> pieces(2);
  size_t offset = 0;
  for (const StoredTensor& tensor : content.tensors) {
    const size_t end = offset + tensor.data.view.size();
    header[tensor.name] = {{"dtype", traits(tensor.dtype).safetensors},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, end}}};
    pieces.push_back(tensor.data);
    offset = end;
  }
  std::string written = header.dump();
  if (written.size() + kDataAlignment > limits::kJsonBytes)
    fail("cannot write {}: its header would pass the limit of {} MiB", path,
         limits::kJsonBytes >> 20);
  const int64_t start = sizeof(uint64_t);
  const uint64_t header_bytes = round_up(start + std::ssize(written), kDataAlignment) - start;
  written.resize(header_bytes, ' ');
  pieces[0].view = {reinterpret_cast<const char*>(&header_bytes), sizeof header_bytes};
  pieces[1].view = written;
  write_file(path, pieces);
}

}  // namespace flyback
