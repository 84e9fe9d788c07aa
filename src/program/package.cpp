// `.fly` files: safetensors files whose metadata holds the manifest.
#include <future>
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
/// A longer tensor is hashed in pieces of this size, so that all cores can share it. Fewer bytes
/// are hashed sooner than a thread starts.
constexpr size_t kPieceBytes = 4 << 20;

std::string code_key(size_t entry, size_t code, std::string_view kind) {
  return text("code.{}.{}.{}", entry, code, kind);
}
std::string weight_key(const std::string& name) { return "weight." + name; }

std::vector<std::string> checksums_of(const std::vector<StoredTensor>& parts) {
  struct Piece {
    size_t part;
    std::string_view bytes;
    std::string hash = {};
  };
  std::vector<Piece> pieces;
  size_t total = 0;
  for (size_t part = 0; part < parts.size(); ++part) {
    const std::string_view bytes = parts[part].data.view;
    for (size_t at = 0; at == 0 || at < bytes.size(); at += kPieceBytes)
      pieces.push_back({part, bytes.substr(at, kPieceBytes)});
    total += bytes.size();
  }
  Progress progress("hashing weights", total);
  const auto hash = [&](size_t index) {
    pieces[index].hash = digest(pieces[index].bytes);
    progress.advance(pieces[index].bytes.size());
  };
  if (total < kPieceBytes) {
    std::ranges::for_each(sequence(pieces.size()), hash);
  } else {
    parallel_for(pieces.size(), hash);
  }
  std::vector<std::string> checksums(parts.size());
  for (const Piece& piece : pieces) checksums[piece.part] += piece.hash;
  for (size_t part = 0; part < parts.size(); ++part) {
    if (parts[part].data.view.size() > kPieceBytes) checksums[part] = digest(checksums[part]);
  }
  return checksums;
}

std::map<std::string, Bytes> checked_parts(const Safetensors& file, const Json& recorded,
                                           const std::vector<std::string>& found) {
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
  if (metadata(kVersionKey) != "1" && metadata(kVersionKey) != std::to_string(kFormatVersion)) {
    fail("it has format version {:.20}, but this Flyback reads versions up to {}",
         metadata(kVersionKey), kFormatVersion);
  }
  if (digest(metadata(kManifestKey)) != metadata(kChecksumKey)) fail("its manifest is damaged");
  // For a deep model, reading the manifest takes as long as hashing the weights on many cores.
  std::future found = std::async(checksums_of, std::cref(file.tensors));
  const Json manifest = parse_json(metadata(kManifestKey));
  auto entries = mapped(manifest.at("entries"), [](const Json& entry) {
    return std::pair(entry.at("name").get<std::string>(), from_manifest(entry));
  });
  std::map<std::string, Bytes> contents =
      checked_parts(file, manifest.at("checksums"), found.get());

  Package package;
  for (auto& [name, program] : entries) {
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
    package.entries.emplace_back(name, std::move(program));
  }
  if (package.entries.empty()) fail("it has no entry point");
  std::erase_if(contents, [](const auto& part) { return !part.first.starts_with("recipe."); });
  package.recipes = std::move(contents);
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
  for (const auto& [key, content] : package.recipes) add_aligned(key, content);
  for (const auto& [name, content] : package.weights) add_aligned(weight_key(name), content);
  const std::vector<std::string> checksums = checksums_of(file.tensors);
  for (size_t i = 0; i < checksums.size(); ++i)
    manifest["checksums"][file.tensors[i].name] = checksums[i];
  const std::string written = manifest.dump();
  const bool loops = std::ranges::any_of(
      package.entries, [](const auto& entry) { return has_loops(entry.second.steps); });
  file.metadata = {{kVersionKey, std::to_string(loops ? kFormatVersion : 1)},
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
