// `.pt2` files, as `torch.export.save` writes them.
#include <utility>

#include "base/limits.h"
#include "base/progress.h"
#include "base/util.h"
#include "import/import.h"
#include "import/schema.h"
#include "import/zip.h"

namespace flyback::import {
namespace {

constexpr std::string_view kGraphFolder = "models/", kGraphSuffix = ".json";

struct ProgramPlace {
  std::string root;  ///< Holds everything, and has the name that the file had when it was saved.
  std::string name;
};

/// The only program, or else the one named `model`, as `torch.export.save` names it.
ProgramPlace find_program(const Zip& zip) {
  std::vector<ProgramPlace> programs;
  for (const std::string& entry : zip.names()) {
    const size_t start = entry.rfind('/') + 1;
    const std::string folder = entry.substr(0, start);
    if (!folder.ends_with(kGraphFolder) || !entry.ends_with(kGraphSuffix)) continue;
    programs.push_back({folder.substr(0, start - kGraphFolder.size()),
                        entry.substr(start, entry.size() - start - kGraphSuffix.size())});
    if (programs.back().name == "model") return programs.back();
  }
  if (programs.size() == 1) return programs[0];
  if (!programs.empty()) {
    unsupported(
        "the .pt2 file holds several programs ({:.300}), and none is named 'model': save one "
        "alone, or make them entry points with flyback.export",
        join(mapped(programs, [](const ProgramPlace& place) { return place.name; })));
  }
  for (const std::string& name : zip.names()) {
    if (name.find("/aotinductor/") != std::string::npos)
      fail("AOTInductor wrote it, not torch.export.save");
    if (name.ends_with("/data.pkl"))
      fail("torch.save or torch.jit.save wrote it, not torch.export.save");
    if (name.ends_with("serialized_exported_program.json")) {
      fail("an old PyTorch wrote it: export the model again with PyTorch 2.10 or later");
    }
  }
  fail("it holds no exported program");
}

Bytes read_text(Zip& zip, const std::string& name) {
  if (zip.size_of(name) > limits::kJsonBytes)
    fail("its entry {} is longer than the limit of {} MiB", name, limits::kJsonBytes >> 20);
  return zip.read(name, limits::kJsonBytes);
}

void read_weights(Zip& zip, const std::string& folder, const std::string& config,
                  Weights& weights) {
  if (!zip.has(folder + config)) {
    fail("it lacks {}: export the model again with PyTorch 2.10 or later", config);
  }
  struct Place {
    std::string name;
    int64_t start, size;
  };
  std::map<std::string, std::vector<Place>> places_by_storage;
  const Json listed = parse_json(read_text(zip, folder + config).view);
  for (const auto& [name, entry] : listed.at("config").items()) {
    if (entry.at("use_pickle")) {
      unsupported(
          "the weight '{}' is a pickled object, such as a torchao tensor, and Flyback never "
          "unpickles. Save torch.export.export(...).run_decompositions({{}}) instead, which "
          "stores its plain tensors, or call flyback.export",
          name);
    }
    const Layout layout = Sizes().read_layout(entry.at("tensor_meta"));
    const Expr size = layout.spec.bytes();
    const Expr start = size == 0 ? 0 : layout.offset * bytes_of(layout.spec.dtype);
    if (!size.is_constant() || !(start + size).is_constant())
      fail("the weight '{}' has no fixed size", name);
    places_by_storage[entry.at("path_name")].push_back({name, start->value, size->value});
  }
  for (const auto& [path, places] : places_by_storage) {
    int64_t end = 0;
    for (const auto& [name, start, size] : places) {
      end = std::max(end, start + size);
      if (std::cmp_greater(end, zip.size_of(folder + path)))
        fail("the weight '{}' has too little data: was it a meta or fake tensor?", name);
    }
    const Bytes storage = zip.read(folder + path, end);
    for (const auto& [name, start, size] : places) weights[name] = storage.slice(start, size);
  }
}

}  // namespace

Model read_archive(const std::string& path) { return read_archive(map_file(path), path); }

Model read_archive(const Bytes& file, const std::string& name) {
  Weights weights;
  Bytes graph;
  try {
    const Progress progress("reading weights");
    Zip zip(file);
    const auto [root, program] = find_program(zip);
    if (zip.has(root + "byteorder") && read_text(zip, root + "byteorder").view == "big") {
      fail("a big-endian machine wrote it");
    }
    graph = read_text(zip, text("{}{}{}{}", root, kGraphFolder, program, kGraphSuffix));
    read_weights(zip, root + "data/weights/", program + "_weights_config.json", weights);
    read_weights(zip, root + "data/constants/", program + "_constants_config.json", weights);
    zip.check_all_read();
  } catch (const Unsupported&) {
    throw;
  } catch (const Error& error) {
    fail("{} is not a valid .pt2 file: {}", name, error.what());
  } catch (const Json::exception& error) {
    fail("{} is not a valid .pt2 file: its list of weights is malformed ({:.300})", name,
         error.what());
  }
  const Progress progress("reading the graph");
  try {
    Model model = read_program(graph.view, std::move(weights));
    for (const Parameter& parameter : model.graph->signature.parameters) {
      if (parameter.role >= Role::Constant && !model.weights.contains(parameter.name))
        fail("the weight '{}' is missing", parameter.name);
    }
    return model;
  } catch (const Unsupported&) {
    throw;
  } catch (const Error& error) {
    fail("{} is not a valid .pt2 file: {}", name, error.what());
  }
}

}  // namespace flyback::import
