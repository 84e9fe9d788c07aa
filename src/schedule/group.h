// A kernel while it grows, and the ways in which a nest can join it.
//
// Joining guesses how the nest's axes lie over the kernel's coordinates, and then checks the guess:
// each load of what the kernel stores must be of the element that the same position computes.
#pragma once

#include "schedule/schedule.h"

namespace flyback::schedule {

class Group {
 public:
  Group(loops::Module& module, const loops::Nest& first, int identity, bool on_gpu);

  /// Adds the nest if it can be computed alongside, or says why not.
  Refusal join(const loops::Nest& nest);
  /// Two independent kernels of one shape can become one: GEMMs with the same A, or large
  /// elementwise kernels.
  bool can_absorb(const Group& other) const;
  void absorb(const Group& other);
  bool writes(BufferId buffer) const;
  /// Whether the nest stores short runs between those that the kernel stores, as the parts of a
  /// stack along the last axis do. Apart, each would make a pass over all of the buffer.
  bool interleaves_with(const loops::Nest& nest) const;

  Kernel kernel;

 private:
  /// Where a position of a nest, and its own column, lie in the kernel.
  struct Placement {
    Indices axes;
    Expr column = 0;
  };

  Part& part() { return kernel.parts[0]; }
  const Part& part() const { return kernel.parts[0]; }
  Expr columns() const { return part().columns * std::ssize(folds_); }
  bool has_many_rows_of(int64_t most_columns) const;
  Refusal conflict_with(const loops::Nest& nest) const;
  Refusal why_misplaced(const loops::Nest& nest) const;
  std::vector<Scalar> own_loads(const Store& store) const;

  std::vector<Placement> placements(const loops::Nest& nest) const;
  std::vector<Placement> placements_by_heads(const loops::Nest& nest,
                                             const std::vector<int>& order) const;
  Scalar value_of(Scalar load) const;
  Scalar at_other_column(const Store& store, Scalar load) const;
  bool is_of_its_size(BufferId buffer) const;
  bool runs_down(BufferId buffer, Expr offset) const;
  bool scatters(const Store& store) const;
  bool transposes(const Store& store) const;
  Refusal why_slower(const loops::Nest& nest) const;
  bool place(const loops::Nest& nest);
  bool place_as_rows(const loops::Nest& nest);
  bool place_paired(const loops::Nest& nest);
  bool place_fanned_out(const loops::Nest& nest);
  bool place_other_part(const loops::Nest& nest);
  bool place_split(const loops::Nest& nest);
  void recoordinate(const std::vector<std::unordered_map<int64_t, Expr>>& copies);

  loops::Module* module_;
  bool on_gpu_;
  std::vector<BufferId> read_;
  std::vector<Store> partial_stores_;  ///< In the axes of their nests.
  /// The columns that one position stands for. A pairing epilogue has two.
  std::vector<Expr> folds_;
};

}  // namespace flyback::schedule
