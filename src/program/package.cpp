// `.fly` files: safetensors files whose metadata holds the manifest.
#include <nlohmann/json.hpp>

#include "base/aligned.h"
#include "base/error.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/parallel.h"
#include "base/progress.h"
#include "base/safetensors.h"
#include "base/util.h"
#include "program/manifest.h"

namespace flyback::program {
namespace {

constexpr const char* kVersionKey = "flyback.version";
constexpr const char* kManifestKey = "flyback.manifest";
constexpr const char* kChecksumKey = "flyback.checksum";
/// Fewer bytes than this are hashed sooner than threads start.
constexpr size_t kParallelBytes = 4 << 20;

std::string code_key(size_t entry, size_t code, std::string_view kind) {
  return text("code.{}.{}.{}", entry, code, kind);
}
std::string weight_key(const std::string& name) { return "weight." + name; }

std::vector<std::string> checksums_of(const std::vector<StoredTensor>& parts) {
  size_t total = 0;
  for (const StoredTensor& part : parts) total += part.data.view.size();
  Progress progress("hashing weights", total);
  std::vector<std::string> checksums(parts.size());
  const auto hash = [&](size_t index) {
    checksums[index] = digest(parts[index].data.view);
    progress.advance(parts[index].data.view.size());
  };
  if (total < kParallelBytes) {
    std::ranges::for_each(sequence(parts.size()), hash);
  } else {
    parallel_for(parts.size(), hash);
  }
  return checksums;
}

std::map<std::string, Bytes> checked_parts(const Safetensors& file, const Json& recorded) {
  const std::vector<std::string> found = checksums_of(file.tensors);
  std::map<std::string, Bytes> parts;
  for (const auto& [name, dtype, shape, data] : file.tensors) {
    if (dtype != DType::U8 || recorded.value(name, "") != found[parts.size()])
      fail("its part '{}' is damaged", name);
    parts[name] = data;
  }
  for (const auto& [name, checksum] : recorded.items()) {
    if (!parts.contains(name)) fail("its part '{}' is missing", name);
  }
  return parts;
}

Package unpack(const Safetensors& file) {
  const auto metadata = [&](const char* key) -> const std::string& {
    if (!file.metadata.contains(key)) fail("Flyback did not write it, or its header is damaged");
    return file.metadata.at(key);
  };
  if (metadata(kVersionKey) != std::to_string(kFormatVersion)) {
    fail("it has format version {:.20}, but this Flyback reads version {}", metadata(kVersionKey),
         kFormatVersion);
  }
  if (digest(metadata(kManifestKey)) != metadata(kChecksumKey)) fail("its manifest is damaged");
  const Json manifest = parse_json(metadata(kManifestKey));
  std::map<std::string, Bytes> contents = checked_parts(file, manifest.at("checksums"));

  Package package;
  for (const Json& entry : manifest.at("entries")) {
    Program program = from_manifest(entry);
    for (size_t i = 0; i < program.codes.size(); ++i) {
      program.codes[i].binary = contents[code_key(package.entries.size(), i, "binary")];
      program.codes[i].ptx = contents[code_key(package.entries.size(), i, "ptx")];
      if (program.codes[i].binary.view.empty()) fail("its kernel {} is missing", i);
    }
    if (!package.entries.empty() &&
        program.target.device != package.entries[0].second.target.device)
      fail("its entry points are for different devices");
    for (const Parameter& parameter : program.signature.parameters) {
      if (parameter.role < Role::Constant) continue;
      Bytes& weight = package.weights[parameter.name];
      // A file that another tool has saved again may have lost its alignment.
      if (!weight.owner) weight = aligned(contents[weight_key(parameter.name)]);
      if (parameter.spec.bytes() != std::ssize(weight.view))
        fail("its weight '{}' has the wrong size", parameter.name);
    }
    package.entries.emplace_back(entry.at("name"), std::move(program));
  }
  if (package.entries.empty()) fail("it has no entry point");
  return package;
}

}  // namespace

void write_package(const std::string& path, const Package& package) {
  Safetensors file;
  Json manifest;
  const auto add = [&](const std::string& name, const Bytes& content) {
    file.tensors.push_back({name, DType::U8, {std::ssize(content.view)}, content});
  };
  const auto add_aligned = [&](const std::string& name, const Bytes& content) {
    if (content.view.empty()) return;
    add(name, content);
    const int64_t gap =
        round_up(std::ssize(content.view), kDataAlignment) - std::ssize(content.view);
    if (gap > 0) add(text("padding.{}", file.tensors.size()), Bytes::own(std::string(gap, '\0')));
  };
  manifest["checksums"] = Json::object();
  for (size_t entry = 0; entry < package.entries.size(); ++entry) {
    const auto& [name, program] = package.entries[entry];
    manifest["entries"].push_back(to_manifest(program));
    manifest["entries"].back()["name"] = name;
    for (size_t i = 0; i < program.codes.size(); ++i) {
      add_aligned(code_key(entry, i, "binary"), program.codes[i].binary);
      add_aligned(code_key(entry, i, "ptx"), program.codes[i].ptx);
    }
  }
  for (const auto& [name, content] : package.weights) add_aligned(weight_key(name), content);
  const std::vector<std::string> checksums = checksums_of(file.tensors);
  for (size_t i = 0; i < checksums.size(); ++i)
    manifest["checksums"][file.tensors[i].name] = checksums[i];
  const std::string written = manifest.dump();
  file.metadata = {{kVersionKey, std::to_string(kFormatVersion)},
                   {kManifestKey, written},
                   {kChecksumKey, digest(written)}};
  write_safetensors(path, file);
}

Package parse_package(const Bytes& file) {
  try {
    return unpack(parse_safetensors(file));
  } catch (const Json::exception& error) {
    fail("its manifest is malformed ({:.300})", error.what());
  }
}

Package read_package(const std::string& path) {
  const Bytes file = map_file(path);
  try {
    return parse_package(file);
  } catch (const Error& error) {
    fail("{} is not a valid .fly file: {}", path, error.what());
  }
}

}  // namespace flyback::program
