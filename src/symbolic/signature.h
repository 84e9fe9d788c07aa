// What a model takes and returns. It passes unchanged from the graph to the program.
#pragma once

#include "base/dtype.h"
#include "symbolic/shape.h"

namespace flyback {

struct TensorSpec {
  DType dtype = DType::U8;
  Shape shape = {}, strides = {};

  bool operator==(const TensorSpec&) const = default;
  Expr bytes() const { return span_of(shape, strides) * bytes_of(dtype); }
};

enum class Role : uint8_t {
  Tensor,      ///< The caller passes it, on the program's device.
  HostScalar,  ///< The caller passes one element in host memory, which kernels get by value.
  Integer,     ///< The caller passes a size.
  Seed,        ///< A fresh random number for each call, which kernels get by value.
  SeedTensor,  ///< The same in device memory, where each replay of a CUDA graph can renew it.
  Constant,    ///< A frozen weight.
  State,       ///< A buffer that the program owns and writes.
};

struct Parameter {
  std::string name = {};
  Role role = Role::Tensor;
  TensorSpec spec = {};
  Expr value = 0;  ///< Of an `Integer`.
  bool written = false;

  bool is_argument() const { return role <= Role::Integer; }
  bool is_by_value() const { return role == Role::HostScalar || role == Role::Seed; }
};

struct Result {
  enum class Kind : uint8_t {
    Output,    ///< A view of `outputs[source]`.
    Argument,  ///< A view of `parameters[source]`.
    Integer,
    Boolean,
    Real,     ///< The element of `outputs[source]`, as a Python float.
    Literal,  ///< `None`, a string, or another value that the export made constant.
  };
  Kind kind = Kind::Literal;
  int source = 0;
  TensorSpec spec = {};
  Expr value = 0;            ///< The number itself, or a view's offset in elements.
  std::string literal = {};  ///< As JSON.
};

struct Signature {
  std::vector<Parameter> parameters;
  std::vector<TensorSpec> outputs;  ///< What each call allocates for its results.
  std::vector<Result> results;
  std::string trees;  ///< How Python nests the arguments and results, as JSON.

  /// Those that the arguments give.
  std::vector<Expr> sizes() const;
};

}  // namespace flyback
