#include "runtime/arguments.h"

#include "base/error.h"
#include "base/util.h"

namespace flyback::runtime {
namespace {

std::string describe_range(Expr size) {
  if (size->high == symbolic::kUnbounded) return text("at least {}", size->low);
  return size->low == -symbolic::kUnbounded ? text("at most {}", size->high)
                                            : text("from {} to {}", size->low, size->high);
}

}  // namespace

void Sizes::define(Expr size, int64_t value, const std::function<std::string()>& what) {
  if (value < size->low || value > size->high)
    fail("{} must be {}, but is {}", what(), describe_range(size), value);
  const size_t place = defined_++;
  if (place < values_.size() && values_[place] == std::pair(size, value)) return;
  values_.resize(place);
  values_.emplace_back(size, value);
  known_.clear();
}

int64_t Sizes::evaluate(Expr formula) const {
  if (const auto known = known_.find(formula); known != known_.end()) return known->second;
  return known_[formula] = symbolic::evaluate(formula, [this](Expr size) {
           const auto found = std::ranges::find(values_, size, &std::pair<Expr, int64_t>::first);
           if (found == values_.end()) fail("no argument gives the size {}", size);
           return found->second;
         });
}

std::vector<int64_t> Sizes::operator()(const Shape& formulas) const {
  return mapped(formulas, [this](Expr formula) { return (*this)(formula); });
}

Tensor Sizes::operator()(const TensorSpec& spec) const {
  Tensor layout{nullptr, spec.dtype, (*this)(spec.shape), (*this)(spec.strides)};
  if (layout.bytes_before() != 0) {
    fail("a tensor has the impossible shape [{}] with strides [{}]", join(layout.shape),
         join(layout.strides));
  }
  return layout;
}

ArgumentChecker::ArgumentChecker(const Signature& signature) : signature_(signature) {
  for (const int index : sequence(signature.parameters.size())) {
    if (signature.parameters[index].is_argument()) parameters_.push_back(index);
  }
  for (const bool strides : {false, true}) {
    for (size_t argument = 0; argument < parameters_.size(); ++argument) {
      if (parameter(argument).role == Role::Integer && !strides)
        sources_.push_back({argument, -1, false});
      for (const int axis : sequence(parameter(argument).spec.shape.size()))
        sources_.push_back({argument, axis, strides});
    }
  }
  // A size comes from the first number in which it is the only unknown. Strides come last.
  std::vector<Expr> known;
  for (auto source = sources_.begin(); source != sources_.end();) {
    const Expr whole = formula(*source);
    std::vector<Expr> unknown = sizes_in(whole);
    std::erase_if(unknown, [&](Expr size) { return contains(known, size); });
    if (unknown.size() == 1) {
      const Expr size = unknown[0],
                 rest = substitute(whole, [&](Expr leaf) { return leaf == size ? 0 : leaf; });
      const std::optional<Expr> factor = exact_quotient(whole - rest, size);
      if (factor && !contains(sizes_in(*factor), size)) {
        definitions_.push_back({*source, size, *factor, rest});
        known.push_back(size);
        source = sources_.begin();
        continue;
      }
    }
    ++source;
  }
  std::erase_if(sources_, [](const Source& source) { return source.is_stride; });
}

Expr ArgumentChecker::formula(const Source& source) const {
  const Parameter& of = parameter(source.argument);
  return source.axis < 0 ? of.value
                         : (source.is_stride ? of.spec.strides : of.spec.shape).at(source.axis);
}

std::string ArgumentChecker::describe(const Source& source) const {
  const std::string& name = parameter(source.argument).name;
  if (source.axis < 0) return text("the input '{}'", name);
  return text("{} {} of the input '{}'", source.is_stride ? "stride" : "dimension", source.axis,
              name);
}

std::string ArgumentChecker::explain(Expr formula) const {
  std::vector<std::string> origins;
  for (const Definition& definition : definitions_) {
    if (contains(sizes_in(formula), definition.size))
      origins.push_back(describe(definition.source));
  }
  if (origins.empty()) return "";
  return text(", to {} {}",
              formula->kind == symbolic::Kind::Size ? "match" : text("be {} given", formula),
              join(origins, " and "));
}

void ArgumentChecker::check_kind(size_t position, const Argument& argument, DeviceKind device,
                                 int ordinal) const {
  const Parameter& wanted = parameter(position);
  const auto* tensor = std::get_if<Tensor>(&argument);
  if ((tensor == nullptr) != (wanted.role == Role::Integer)) {
    fail("the input '{}' must be {}", wanted.name,
         tensor == nullptr ? "a tensor, not an integer" : "an integer, not a tensor");
  }
  if (tensor == nullptr) return;
  if (tensor->dtype != wanted.spec.dtype)
    fail("the input '{}' must be {}, but is {}", wanted.name, wanted.spec.dtype, tensor->dtype);
  if (tensor->shape.size() != wanted.spec.shape.size()) {
    fail("the input '{}' must have the shape [{}], but has [{}]", wanted.name,
         join(wanted.spec.shape), join(tensor->shape));
  }
  if (std::ranges::any_of(tensor->shape, [](int64_t size) { return size < 0; }))
    fail("the input '{}' has the impossible shape [{}]", wanted.name, join(tensor->shape));
  if (wanted.role == Role::HostScalar) device = DeviceKind::Cpu;
  if (tensor->device != device)
    fail("the input '{}' must be on the device {}, but is on {}", wanted.name, device,
         tensor->device);
  if (device == DeviceKind::Cuda && tensor->ordinal != ordinal) {
    fail("the input '{}' must be on cuda:{}, but is on cuda:{}", wanted.name, ordinal,
         tensor->ordinal);
  }
}

void ArgumentChecker::bind(std::span<const Argument> arguments, DeviceKind device, int ordinal,
                           Sizes& sizes) const {
  if (arguments.size() != parameters_.size()) {
    const auto names =
        mapped(parameters_, [&](int index) { return signature_.parameters[index].name; });
    fail("the program takes {} inputs ({}), but got {}", names.size(), join(names),
         arguments.size());
  }
  for (size_t position = 0; position < arguments.size(); ++position)
    check_kind(position, arguments[position], device, ordinal);
  const auto given = [&](const Source& source) {
    const auto* tensor = std::get_if<Tensor>(&arguments[source.argument]);
    return tensor == nullptr ? std::get<int64_t>(arguments[source.argument])
                             : (source.is_stride ? tensor->strides : tensor->shape)[source.axis];
  };
  sizes.clear();
  for (const Definition& definition : definitions_) {
    const Source& source = definition.source;
    const int64_t factor = sizes(definition.factor);
    int64_t multiple = 0;
    if (__builtin_sub_overflow(given(source), sizes(definition.rest), &multiple))
      fail("{} is out of range: it is {}", describe(source), given(source));
    const int64_t value = factor == 0    ? definition.size->value
                          : factor == -1 ? -std::max(multiple, -symbolic::kUnbounded)
                                         : multiple / factor;
    sizes.define(definition.size, value, [&] {
      const bool is_plain = formula(source) == definition.size;
      return is_plain ? describe(source)
                      : text("{} is {} = {}, so {}", describe(source), given(source),
                             formula(source), definition.size);
    });
  }
  for (const Source& source : sources_) {
    const Expr wanted = formula(source);
    if (sizes(wanted) != given(source))
      fail("{} must be {}{}, but is {}", describe(source), sizes(wanted), explain(wanted),
           given(source));
  }
  check_overlap(arguments);
}

void ArgumentChecker::check_overlap(std::span<const Argument> arguments) const {
  struct Written {
    Footprint::Extent extent;
    size_t position;
    uintptr_t reach = 0;  ///< The highest end among this one and those that begin before it.
  };
  std::vector<Written> written;
  for (size_t position = 0; position < arguments.size(); ++position) {
    if (parameter(position).written)
      written.push_back({std::get<Tensor>(arguments[position]).footprint().extent(), position});
  }
  if (written.empty()) return;
  const auto begin_of = [](const Written& one) { return one.extent.begin; };
  std::ranges::sort(written, {}, begin_of);
  uintptr_t reach = 0;
  for (Written& one : written) one.reach = reach = std::max(reach, one.extent.end);

  for (size_t position = 0; position < arguments.size(); ++position) {
    const auto* tensor = std::get_if<Tensor>(&arguments[position]);
    if (tensor == nullptr) continue;
    const auto [begin, end] = tensor->footprint().extent();
    auto near = std::ranges::lower_bound(written, end, {}, begin_of);
    while (near != written.begin() && (--near)->reach > begin) {
      if (near->position == position ||
          !overlap(tensor->footprint(), std::get<Tensor>(arguments[near->position]).footprint()))
        continue;
      throw Overlap(
          text("the model writes its input '{}', so '{}' must not be the same tensor or overlap it",
               parameter(near->position).name, parameter(position).name));
    }
  }
}

bool ArgumentChecker::has_strides(const Tensor& tensor, const TensorSpec& spec,
                                  const Sizes& sizes) {
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != sizes(spec.strides[axis]))
      return contains(tensor.shape, 0);
  }
  return true;
}

}  // namespace flyback::runtime
