#include "compiler/program_cache.h"

#include <dlfcn.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/hash.h"
#include "base/progress.h"
#include "base/text.h"
#include "compiler/toolchain.h"
#include "program/manifest.h"

namespace flyback::compiler {
namespace {

/// A smaller graph compiles about as fast as its entry is written.
constexpr size_t kLeastCachedBytes = 1 << 16;

/// Tells this build of the compiler from others of its version.
std::string build_identity() {
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&build_identity), &own);
  std::error_code unknown;
  return text("{} {}", std::filesystem::file_size(own.dli_fname, unknown),
              std::filesystem::last_write_time(own.dli_fname, unknown).time_since_epoch().count());
}

std::string key_of(std::string_view json) { return text("{} {}", build_identity(), digest(json)); }

std::string described(const rewrite::ValueRange& range) {
  return text("{} {} {} {} {} {}", range.low, range.high, range.whole, range.is_balanced,
              range.is_ascending, range.is_e2m1);
}

std::optional<Programs> restored(const Bytes& entry, const Target& target,
                                 const Toolchain& toolchain, const RangeByName& range_of) {
  const Progress progress("reading the cache");
  const Json held = parse_json(entry.view);
  for (const auto& [name, range] : held.at("ranges").items()) {
    if (range != described(range_of(name))) return std::nullopt;
  }
  Programs programs{program::from_manifest(held.at("main")),
                    program::from_manifest(held.at("packer"))};
  for (program::Program* each : {&programs.main, &programs.packer}) {
    each->target = target;
    toolchain.build(each->codes);
  }
  return programs;
}

}  // namespace

void check_program(std::string_view json) {
  if (json.size() < kLeastCachedBytes) {
    import::read_program(json, {});
    return;
  }
  const Cache cache("imported programs");
  const std::string key = key_of(json);
  if (!cache.find(key).empty()) return;
  import::read_program(json, {});
  cache.store(key, {Bytes::own("supported")});
}

Programs compile_program(std::string_view json, const import::Settings& settings,
                         const Options& options, const RangeByName& range_of) {
  Json ranges = Json::object();
  const auto compiled = [&] {
    const import::Model model = import::read_program(json, {}, settings);
    Compiled all = compile(*model.graph, options, options.target, [&](const Parameter& weight) {
      const rewrite::ValueRange range = range_of(weight.name);
      ranges[weight.name] = described(range);
      return range;
    });
    return Programs{std::move(all.main), std::move(all.packer)};
  };
  if (json.size() < kLeastCachedBytes || options.observe || options.choose ||
      options.back_end != nullptr)
    return compiled();

  const std::unique_ptr<Toolchain> toolchain = Toolchain::for_target(options.target);
  const Cache cache = toolchain->cache();
  const std::string key = text(
      "{} {} {} {} {} {} {} {}", key_of(json), options.target.arch(), options.target.processors,
      options.target.shared_bytes, options.tuning_device != nullptr ? options.tuning_budget : 0,
      options.reuse_memory, settings.tf32_products, settings.tf32_convolutions);
  for (const Bytes& entry : cache.find(key)) {
    if (auto known = restored(entry, options.target, *toolchain, range_of))
      return *std::move(known);
  }
  Programs programs = compiled();
  const Json held = {{"ranges", ranges},
                     {"main", program::to_manifest(programs.main)},
                     {"packer", program::to_manifest(programs.packer)}};
  cache.store(key, {Bytes::own(held.dump())});
  return programs;
}

}  // namespace flyback::compiler
