// `.pt2` files, as `torch.export.save` writes them.
#include "import/import.h"
#include "import/schema.h"
#include "import/zip.h"

namespace flyback::import {
namespace {

constexpr std::string_view kGraphEntry = "models/model.json";

/// The folder that holds everything. It has the name that the file had when it was saved.
std::string find_root(const Zip& zip) {
  for (const std::string& name : zip.names()) {
    if (name.ends_with(kGraphEntry)) return name.substr(0, name.size() - kGraphEntry.size());
    if (name.ends_with("/data.pkl"))
      fail("torch.save or torch.jit.save wrote it, not torch.export.save");
    if (name.ends_with("serialized_exported_program.json")) {
      fail("an old PyTorch wrote it: export the model again with PyTorch 2.10 or later");
    }
  }
  fail("it holds no exported program");
}

void read_weights(Zip& zip, const std::string& folder, const std::string& config,
                  Weights& weights) {
  if (!zip.has(folder + config)) {
    fail("its weights are pickled: export the model again with PyTorch 2.10 or later");
  }
  const Json entries = parse_json(zip.read(folder + config).view).at("config");
  for (const auto& [name, entry] : entries.items()) {
    if (entry.at("use_pickle")) {
      unsupported(
          "the weight '{}' is a pickled object, such as a torchao tensor, and Flyback never "
          "unpickles. Save torch.export.export(...).run_decompositions({{}}) instead, which "
          "stores its plain tensors",
          name);
    }
    const Layout layout = Sizes().read_layout(entry.at("tensor_meta"));
    const Bytes storage = zip.read(folder + entry.at("path_name").get<std::string>());
    const int64_t size = layout.spec.bytes().hint();
    const int64_t start = size == 0 ? 0 : (layout.offset * bytes_of(layout.spec.dtype)).hint();
    if (size > std::ssize(storage.view) - start) {
      fail("the weight '{}' has too little data: was it a meta or fake tensor?", name);
    }
    weights[name] = storage.slice(start, size);
  }
}

}  // namespace

Model read_archive(const std::string& path) {
  const Bytes readable = map_file(path);  // Its failure needs no more said.
  Weights weights;
  Bytes graph;
  try {
    Zip zip(path);
    const std::string root = find_root(zip);
    if (zip.has(root + "byteorder") && zip.read(root + "byteorder").view != "little") {
      fail("a big-endian machine wrote it");
    }
    read_weights(zip, root + "data/weights/", "model_weights_config.json", weights);
    read_weights(zip, root + "data/constants/", "model_constants_config.json", weights);
    graph = zip.read(root + std::string(kGraphEntry));
  } catch (const Unsupported&) {
    throw;
  } catch (const Error& error) {
    fail("{} is not a valid .pt2 file: {}", path, error.what());
  } catch (const Json::exception& error) {
    fail("{} is not a valid .pt2 file: its list of weights is malformed ({})", path, error.what());
  }
  return read_program(graph.view, std::move(weights));
}

}  // namespace flyback::import
