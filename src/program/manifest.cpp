#include "program/manifest.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/util.h"
#include "program/verify.h"
#include "symbolic/syntax.h"

namespace flyback::program {
namespace {

// Each `fields` lists a struct's members with their keys, for reading and writing alike.
template <class T>
using Is = std::type_identity<T>;

void fields(Is<TensorSpec>, auto& x, auto field) {
  field("dtype", x.dtype), field("shape", x.shape), field("strides", x.strides);
}
void fields(Is<Parameter>, auto& x, auto field) {
  field("name", x.name), field("role", x.role), field("tensor", x.spec);
  field("value", x.value), field("written", x.written);
}
void fields(Is<Result>, auto& x, auto field) {
  field("kind", x.kind), field("source", x.source), field("tensor", x.spec);
  field("value", x.value), field("literal", x.literal);
}
void fields(Is<Signature>, auto& x, auto field) {
  field("parameters", x.parameters), field("outputs", x.outputs);
  field("results", x.results), field("trees", x.trees);
}
void fields(Is<Code>, auto& x, auto field) { field("name", x.name), field("source", x.source); }
void fields(Is<Operand>, auto& x, auto field) {
  field("kind", x.kind), field("index", x.index), field("value", x.value);
}
void fields(Is<TensorMap>, auto& x, auto field) {
  field("base", x.base), field("offset", x.offset), field("element_bytes", x.element_bytes);
  field("sizes", x.sizes), field("strides", x.strides), field("box", x.box),
      field("swizzle_bytes", x.swizzle_bytes);
  field("tf32", x.rounds_to_tf32), field("lower_corner", x.lower_corner);
  field("upper_corner", x.upper_corner), field("steps", x.steps);
}
void fields(Is<Site>, auto& x, auto field) {
  field("module", x.module), field("line", x.line), field("statement", x.statement);
  field("ops", x.ops), field("heavy", x.is_heavy);
}
void fields(Is<Access>, auto& x, auto field) {
  field("place", x.place), field("dtype", x.dtype), field("elements", x.elements);
  field("written", x.written);
}
void fields(Is<Provenance>, auto& x, auto field) {
  field("sites", x.sites), field("accesses", x.accesses);
  field("kind", x.kind), field("shape", x.shape), field("tile", x.tile);
  field("bytes", x.bytes), field("flops", x.flops), field("arithmetic", x.arithmetic);
  field("tf32", x.tf32), field("tuned", x.tuned), field("boundary", x.boundary);
  field("costs", x.costs);
}
void fields(Is<Outline::Module>, auto& x, auto field) {
  field("path", x.path), field("digest", x.digest);
}
void fields(Is<Outline>, auto& x, auto field) {
  field("modules", x.modules), field("parameters", x.parameters);
}
void fields(Is<Launch>, auto& x, auto field) {
  field("code", x.code), field("blocks", x.blocks), field("threads", x.threads);
  field("scratch_bytes", x.scratch_bytes), field("maps", x.maps), field("operands", x.operands);
  field("provenance", x.provenance);
}
void fields(Is<Read>, auto& x, auto field) {
  field("source", x.source), field("dtype", x.dtype), field("size", x.size),
      field("origin", x.origin);
}
void fields(Is<Require>, auto& x, auto field) {
  field("condition", x.condition), field("message", x.message);
}
void fields(Is<Branch>, auto& x, auto field) {
  field("condition", x.condition), field("then", x.then), field("otherwise", x.otherwise);
  field("is_variant", x.is_variant);
}
void fields(Is<Loop>, auto& x, auto field) {
  field("counter", x.counter), field("turns", x.turns), field("stops", x.stops);
  field("steps", x.steps);
}
void fields(Is<Program>, auto& x, auto field) {
  field("signature", x.signature), field("codes", x.codes);
  field("arena_bytes", x.arena_bytes), field("steps", x.steps), field("outline", x.outline);
}

std::vector<std::string_view> names(Role) {
  return {"tensor", "host_scalar", "integer", "seed", "seed_tensor", "constant", "state"};
}
std::vector<std::string_view> names(Result::Kind) {
  return {"output", "argument", "integer", "boolean", "real", "literal"};
}
std::vector<std::string_view> names(Operand::Kind) {
  return {"parameter", "output", "arena", "late", "size", "errors"};
}
std::vector<std::string_view> names(DType) {
  return mapped(all_dtypes(), [](const DTypeTraits& t) { return t.name; });
}
constexpr std::array<std::string_view, 5> kStepNames = {"launch", "read", "require", "branch",
                                                        "loop"};

size_t position_in(std::span<const std::string_view> known, const std::string& name) {
  const auto found = std::ranges::find(known, name);
  if (found == known.end()) fail("its manifest has the unknown word '{}'", name);
  return found - known.begin();
}

/// A program runs without its provenance, and most tensor maps without these keys.
template <class T>
bool is_optional(std::string_view key) {
  constexpr std::array<std::string_view, 4> kOfMaps = {"tf32", "lower_corner", "upper_corner",
                                                       "steps"};
  return std::is_same_v<T, Provenance> || (std::is_same_v<T, TensorMap> && contains(kOfMaps, key));
}

template <class T>
concept Plain = std::is_arithmetic_v<T> || std::is_same_v<T, std::string>;

class Writer {
 public:
  Json sizes = Json::object();

  template <class T>
  Json write(const T& value) {
    if constexpr (Plain<T>) {
      return value;
    } else if constexpr (std::is_enum_v<T>) {
      return names(value)[static_cast<size_t>(value)];
    } else {
      Json object = Json::object();
      fields(Is<T>(), value,
             [&](const char* key, const auto& member) { object[key] = this->write(member); });
      return object;
    }
  }

  template <class T>
  Json write(const std::vector<T>& items) {
    Json array = Json::array();
    for (const T& item : items) array.push_back(write(item));
    return array;
  }

  Json write(const Step& step) {
    const Step::variant& which = step;
    return {{kStepNames.at(step.index()),
             std::visit([&](const auto& inner) { return write(inner); }, which)}};
  }

  Json write(Expr formula) {
    for (const Expr size : sizes_in(formula))
      sizes[size->name] = {{"low", size->low}, {"high", size->high}, {"hint", size->value}};
    return formula.is_constant() ? Json(formula->value) : Json(formula.str());
  }
};

class Reader {
 public:
  explicit Reader(const Json& sizes) : sizes_(sizes) {}

  template <class T>
  void read(const Json& from, T& value) {
    if constexpr (Plain<T>) {
      from.get_to(value);
    } else if constexpr (std::is_enum_v<T>) {
      value = static_cast<T>(position_in(names(value), from));
    } else {
      fields(Is<T>(), value, [&](const char* key, auto& member) {
        if (!is_optional<T>(key) || from.contains(key)) this->read(from.at(key), member);
      });
    }
  }

  template <class T>
  void read(const Json& from, std::vector<T>& items) {
    for (const Json& item : from.get_ref<const Json::array_t&>()) read(item, items.emplace_back());
  }

  void read(const Json& from, Step& step) {
    if (!from.is_object() || from.size() != 1) fail("its manifest has a malformed step");
    step = std::array<Step, 5>{Launch(), Read(), Require(), Branch(), Loop()}.at(
        position_in(kStepNames, from.begin().key()));
    Step::variant& which = step;
    std::visit([&](auto& inner) { read(from.front(), inner); }, which);
  }

  void read(const Json& from, Expr& formula) {
    if (from.is_number_integer()) {
      formula = from.get<int64_t>();
      return;
    }
    const auto [known, is_new] = formulas_.try_emplace(from.get<std::string>());
    if (is_new) {
      known->second = symbolic::parse(known->first, [&](const std::string& name) {
        const Json& size = sizes_.at(name);
        return Expr::size(name, size.at("low"), size.at("high"), size.at("hint"));
      });
    }
    formula = known->second;
  }

 private:
  const Json& sizes_;
  std::map<std::string, Expr> formulas_;
};

/// A file may have been compiled on a GPU that is not among those that `--arch` names.
Target read_target(DeviceKind device, std::string_view arch) {
  Target gpu{.device = device};
  if (gpu.is_cuda() && arch.starts_with("sm_"))
    std::from_chars(arch.begin() + 3, arch.end(), gpu.sm);
  if (gpu.chip().sm == 0 || gpu.arch() != arch) return Target::named(device, arch);
  Target nearest = Target::named(device, gpu.chip().str());
  nearest.sm = gpu.sm;
  return nearest;
}

}  // namespace

Json to_manifest(const Program& program) {
  Writer writer;
  Json manifest = writer.write(program);
  manifest["sizes"] = writer.sizes;
  manifest["device"] = name_of(program.target.device);
  manifest["arch"] = program.target.arch();
  return manifest;
}

Program from_manifest(const Json& manifest) {
  Program program;
  program.target = read_target(parse_device(manifest.at("device").get<std::string>()),
                               manifest.at("arch").get<std::string>());
  Reader(manifest.at("sizes")).read(manifest, program);
  verify(program);
  return program;
}

}  // namespace flyback::program
