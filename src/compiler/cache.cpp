#include "compiler/cache.h"

#include <cstdlib>
#include <filesystem>

#include "base/error.h"
#include "base/hash.h"
#include "base/safetensors.h"
#include "base/util.h"

namespace flyback::compiler {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

Cache::Cache() : folder_(variable("FLYBACK_CACHE_DIR")) {
  if (!folder_.empty()) return;
  const std::string shared = variable("XDG_CACHE_HOME");
  folder_ = (shared.empty() ? variable("HOME") + "/.cache" : shared) + "/flyback";
}

std::string Cache::path_of(std::string_view key) const {
  return text("{}/{}", folder_, digest(FLYBACK_VERSION + std::string(key)));
}

std::vector<Bytes> Cache::find(std::string_view key) const {
  try {
    Safetensors entry = read_safetensors(path_of(key));
    const auto is_intact = [&](const StoredTensor& part) {
      return entry.metadata[part.name] == digest(part.data.view);
    };
    if (!std::ranges::all_of(entry.tensors, is_intact)) return {};
    return mapped(entry.tensors,
                  [](const StoredTensor& part) { return Bytes::own(std::string(part.data.view)); });
  } catch (const Error&) {
    return {};
  }
}

void Cache::store(std::string_view key, const std::vector<Bytes>& parts) const {
  Safetensors entry;
  for (const Bytes& part : parts) {
    const std::string name = std::to_string(entry.tensors.size());
    entry.tensors.push_back({name, DType::U8, {std::ssize(part.view)}, part});
    entry.metadata[name] = digest(part.view);
  }
  std::error_code ignored;
  std::filesystem::create_directories(folder_, ignored);
  try {
    write_safetensors(path_of(key), entry);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next compilation just takes longer.
  }
}

}  // namespace flyback::compiler
