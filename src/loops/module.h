// A model as a list of loop nests over flat buffers. Views are gone: they are index arithmetic.
#pragma once

#include "loops/scalar.h"

namespace flyback::loops {

struct Buffer {
  enum class Place : uint8_t {
    Parameter,
    Output,
    Temporary,
    Nowhere,  ///< What is stored here is computed only for the errors that it reports.
  };
  Place place;
  int index = 0;  ///< Of the parameter or the output.
  DType dtype = DType::U8;
  Expr elements = 0;
  /// A temporary whose memory this is too. A turn of a loop reads what it carries from one half of
  /// that, and writes the other half under this name, so the two do not depend on each other.
  BufferId alias_of = -1;
};

/// Goes back to the loop's `graph::LoopBegin`, unless its turns are over or `stops` holds.
struct Repeat {
  Expr stops = 0;
};

/// What the host does between kernels. A `graph::Read` is of a nest's value.
using HostStep =
    std::variant<std::monostate, graph::Read, graph::Require, graph::LoopBegin, Repeat>;

/// One store for each position of `shape`, whose axes are the loop variables.
struct Nest {
  Shape shape;
  Store store;
  Expr columns = 1;   ///< The extent of `kColumn`, which reductions, scans and some scatters have.
  bool whole = true;  ///< It stores each element of its buffer once.
  bool ordered = false;  ///< Its columns must run one after another.
  bool is_copy = false;  ///< It loads from a buffer of the same layout, and does nothing else.
  HostStep host = {};
  Expr condition = 1;
  std::vector<OriginRef> origins = {};
};

struct Module {
  Signature signature;
  Pool pool;
  std::vector<Buffer> buffers;
  std::vector<Nest> nests;

  /// Whether it is a parameter that the program never writes.
  bool is_read_only(BufferId buffer) const;
  /// The buffer under whose name its memory is planned.
  BufferId owner_of(BufferId buffer) const {
    return buffers[buffer].alias_of < 0 ? buffer : buffers[buffer].alias_of;
  }
  /// The typical size of the buffer that it loads from.
  int64_t elements_under(Scalar load) const { return buffers[load->buffer()].elements.hint(); }
  std::vector<BufferId> buffers_read(std::span<const Store> stores) const;

  std::string name(BufferId buffer) const;
  /// One line for each store, and for each scalar that has several users.
  std::string str(std::span<const Store> stores) const;
  std::string str() const;
};

/// Inlines each value into its users, or stores it if they would repeat too much work.
Module lower(const graph::Graph& graph, bool on_gpu);

}  // namespace flyback::loops
