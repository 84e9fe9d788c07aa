#include "compiler/cache.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <charconv>
#include <cstdlib>
#include <filesystem>

#include "base/error.h"
#include "base/hash.h"
#include "base/safetensors.h"
#include "base/util.h"

namespace flyback::compiler {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t kDefaultLimitMib = 1024;
/// The folder may hold other people's files. Ours have this in their names, as have the drafts that
/// a killed process leaves.
constexpr std::string_view kSuffix = ".flycache";

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// Empty if the user has no home.
std::string chosen_folder() {
  if (std::string own = variable("FLYBACK_CACHE_DIR"); !own.empty()) return own;
  if (const std::string all = variable("XDG_CACHE_HOME"); !all.empty()) return all + "/flyback";
  return variable("HOME").empty() ? "" : variable("HOME") + "/.cache/flyback";
}

uint64_t chosen_limit() {
  const std::string given = variable("FLYBACK_CACHE_MIB");
  uint32_t mib = kDefaultLimitMib;
  const char* end = given.data() + given.size();
  if (!given.empty() && std::from_chars(given.data(), end, mib) != std::from_chars_result{end, {}})
    fail("FLYBACK_CACHE_MIB must be a whole number of MiB, but is '{}'", given);
  return uint64_t{mib} << 20;
}

/// Ties the parts to their order and to the entry's name.
std::string checksum(const std::string& name, const std::vector<Bytes>& parts) {
  return digest(name + join(mapped(parts, [](const Bytes& part) { return digest(part.view); })));
}

}  // namespace

Cache::Cache(std::string_view scope)
    : folder_(chosen_folder()),
      scope_(digest(text("{} {}", FLYBACK_VERSION, scope))),
      limit_bytes_(chosen_limit()) {}

Cache::~Cache() {
  if (!has_grown_) return;
  std::vector<std::tuple<fs::file_time_type, uint64_t, fs::path>> entries;
  std::error_code failure;  // Other processes add and remove files meanwhile.
  for (fs::directory_iterator file(folder_, failure), end; file != end; file.increment(failure)) {
    if (file->path().filename().string().find(kSuffix) == std::string::npos) continue;
    const uint64_t bytes = file->file_size(failure);
    if (!failure) entries.emplace_back(file->last_write_time(failure), bytes, file->path());
  }
  std::ranges::sort(entries, std::greater());
  uint64_t kept = 0;
  for (const auto& [used, bytes, path] : entries) {
    if ((kept += bytes) > limit_bytes_) fs::remove(path, failure);
  }
}

std::string Cache::name_of(std::string_view key) const {
  return digest(scope_ + std::string(key)) + std::string(kSuffix);
}

std::vector<Bytes> Cache::find(std::string_view key) const {
  if (folder_.empty()) return {};
  const std::string name = name_of(key), path = folder_ + "/" + name;
  try {
    Safetensors entry = read_safetensors(path);
    std::vector<Bytes> parts = mapped(entry.tensors, [](const StoredTensor& part) {
      return Bytes::own(std::string(part.data.view));
    });
    if (entry.metadata["checksum"] != checksum(name, parts)) return {};
    utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
    return parts;
  } catch (const Error&) {
    return {};
  }
}

void Cache::store(std::string_view key, const std::vector<Bytes>& parts) const {
  if (folder_.empty()) return;
  const std::string name = name_of(key);
  Safetensors entry{{{"checksum", checksum(name, parts)}}, {}};
  for (const Bytes& part : parts) {
    entry.tensors.push_back(
        {text("{:04}", entry.tensors.size()), DType::U8, {std::ssize(part.view)}, part});
  }
  has_grown_ = true;
  std::error_code ignored;
  fs::create_directories(folder_, ignored);
  try {
    write_safetensors(folder_ + "/" + name, entry);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next compilation just takes longer.
  }
}

}  // namespace flyback::compiler
