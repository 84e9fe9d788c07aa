// `.fly` files: safetensors files whose metadata holds the manifest.
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/hash.h"
#include "base/safetensors.h"
#include "base/util.h"
#include "program/manifest.h"

namespace flyback::program {
namespace {

using nlohmann::json;

constexpr const char* kVersionKey = "flyback.version";
constexpr const char* kManifestKey = "flyback.manifest";
constexpr const char* kChecksumKey = "flyback.checksum";

std::string code_key(size_t entry, size_t code, std::string_view kind) {
  return text("code.{}.{}.{}", entry, code, kind);
}
std::string weight_key(const std::string& name) { return "weight." + name; }

Package unpack(const Safetensors& file) {
  const auto metadata = [&](const char* key) {
    if (!file.metadata.contains(key)) fail("Flyback did not write it, or its header is damaged");
    return file.metadata.at(key);
  };
  if (metadata(kVersionKey) != std::to_string(kFormatVersion)) {
    fail("it has format version {:.20}, but this Flyback reads version {}", metadata(kVersionKey),
         kFormatVersion);
  }
  if (digest(metadata(kManifestKey)) != metadata(kChecksumKey)) fail("its manifest is damaged");
  const json manifest = json::parse(metadata(kManifestKey));

  std::map<std::string, Bytes> contents;
  for (const StoredTensor& tensor : file.tensors) contents[tensor.name] = tensor.data;
  for (const auto& [name, checksum] : manifest.at("checksums").items()) {
    if (!contents.contains(name) || digest(contents[name].view) != checksum)
      fail("its part '{}' is damaged", name);
  }

  Package package;
  for (const json& entry : manifest.at("entries")) {
    Program program = from_manifest(entry);
    for (size_t i = 0; i < program.codes.size(); ++i) {
      program.codes[i].binary = contents[code_key(package.entries.size(), i, "binary")];
      program.codes[i].ptx = contents[code_key(package.entries.size(), i, "ptx")];
    }
    for (const Parameter& parameter : program.signature.parameters) {
      if (parameter.role < Role::Constant) continue;
      const Bytes& weight = package.weights[parameter.name] = contents[weight_key(parameter.name)];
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
  json manifest;
  const auto add = [&](const std::string& name, const Bytes& content) {
    file.tensors.push_back({name, DType::U8, {std::ssize(content.view)}, content});
    manifest["checksums"][name] = digest(content.view);
  };
  const auto add_aligned = [&](const std::string& name, const Bytes& content) {
    if (content.view.empty()) return;
    add(name, content);
    const int64_t gap =
        round_up(std::ssize(content.view), kDataAlignment) - std::ssize(content.view);
    if (gap > 0) add(text("padding.{}", file.tensors.size()), Bytes::own(std::string(gap, '\0')));
  };
  manifest["checksums"] = json::object();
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
  const std::string written = manifest.dump();
  file.metadata = {{kVersionKey, std::to_string(kFormatVersion)},
                   {kManifestKey, written},
                   {kChecksumKey, digest(written)}};
  write_safetensors(path, file);
}

Package read_package(const std::string& path) {
  const Safetensors file = read_safetensors(path, ".fly");
  try {
    return unpack(file);
  } catch (const Error& error) {
    fail("{} is not a valid .fly file: {}", path, error.what());
  } catch (const json::exception& error) {
    fail("{} is not a valid .fly file: its manifest is malformed ({})", path, error.what());
  }
}

}  // namespace flyback::program
