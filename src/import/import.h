// Reads a model in PyTorch's export schema. Both routes into Flyback end here.
#pragma once

#include <map>
#include <set>

#include "base/error.h"
#include "base/file.h"
#include "base/target.h"
#include "graph/graph.h"

namespace flyback::import {

/// The content of weights by their names in the model, each from its first element on.
using Weights = std::map<std::string, Bytes>;

struct Model {
  graph::GraphPtr graph;
  DeviceKind device = DeviceKind::Cpu;  ///< Where the model's tensors were.
  Weights weights;                      ///< Empty if the caller holds them.
  std::set<std::string> saved = {};     ///< The weights that a checkpoint of the model has.
};

/// PyTorch's settings that change what an operator means.
struct Settings {
  bool tf32_products = false, tf32_convolutions = false;
};

/// Names the node, so that the caller can run it elsewhere and try again.
struct UnsupportedNode : Unsupported {
  UnsupportedNode(const std::string& message, std::string node)
      : Unsupported(message), node(std::move(node)) {}
  std::string node;
};

/// From the JSON of an exported program. Weights at one address become one parameter.
Model read_program(std::string_view json, Weights weights, const Settings& settings = {});
/// From a `.pt2` file. Nothing is ever unpickled.
Model read_archive(const std::string& path);
/// From its content. `name` is for messages.
Model read_archive(const Bytes& file, const std::string& name);

/// `name` is as in `aten.add` or `torchao.quantize_affine`.
bool knows_operator(std::string_view name);

}  // namespace flyback::import
