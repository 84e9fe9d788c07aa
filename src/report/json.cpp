// Reports as JSON, and as pages, which draw themselves from that JSON.
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "base/util.h"
#include "report/diff.h"
#include "report/page.h"
#include "report/words.h"

namespace flyback::report {
namespace {

using Json = nlohmann::ordered_json;

Json json_of(const Kernel& kernel) {
  const program::Provenance& about = kernel.about;
  std::vector<std::string> ops, modules;
  Json sources = Json::array(), reads = Json::array(), writes = Json::array();
  for (const program::Site& site : about.sites) {
    for (const std::string& op : site.ops) push_unique(ops, op);
    push_unique(modules, site.module);
    Json& source = sources.emplace_back();
    source["module"] = site.module;
    source["line"] = site.line;
    source["statement"] = site.statement;
    source["ops"] = site.ops;
  }
  for (const Buffer& buffer : kernel.buffers) {
    Json& access = (buffer.written ? writes : reads).emplace_back();
    access["name"] = buffer.name;
    access["dtype"] = name_of(buffer.dtype);
    access["bytes"] = buffer.bytes;
  }
  Json json;
  json["name"] = kernel.name;
  json["module"] = kernel.main_site().module;
  json["line"] = kernel.main_site().line;
  json["modules"] = modules;
  json["source_ops"] = ops;
  json["kind"] = about.kind;
  json["shape"] = about.shape;
  json["dtypes"] = kernel.types();
  json["bytes"] = kernel.bytes;
  json["flops"] = kernel.flops;
  json["tile"] = about.tile;
  json["tuned"] = about.tuned;
  json["blocks"] = kernel.blocks;
  json["threads"] = kernel.threads;
  json["scratch_bytes"] = kernel.scratch_bytes;
  json["not_fused_because"] = about.boundary;
  json["costs"] = about.costs;
  json["sources"] = sources;
  json["reads"] = reads;
  json["writes"] = writes;
  json["code"] = kernel.code;
  if (kernel.seconds == 0) return json;
  json["seconds"] = kernel.seconds;
  json["roofline_share"] = kernel.roofline_share();
  json["bound_by"] = kernel.compute_seconds > kernel.memory_seconds ? "compute" : "memory";
  return json;
}

void add_timing(Json& json, const Timing& timing) {
  Json& latency = json["latency"];
  latency["calls"] = timing.latencies.size();
  for (const auto& [name, quantile] :
       {std::pair("least", 0.0), {"median", 0.5}, {"p90", 0.9}, {"p99", 0.99}, {"most", 1.0}})
    latency[name] = timing.latency(quantile);
  if (timing.back_to_back > 0) latency["back_to_back"] = timing.back_to_back;
  json["roofline"]["bytes_per_second"] = timing.bytes_per_second;
  Json& rates = json["roofline"]["flops_per_second"] = Json::object();
  for (const auto& [arithmetic, rate] : timing.flops_per_second) rates[arithmetic] = rate;
}

Json json_of(const Report& report, bool for_page) {
  Json json;
  json["title"] = report.title;
  json["device"] = name_of(report.target.device);
  json["arch"] = report.target.arch();
  json["notes"] = report.notes;
  json["bytes"] = report.total(&Kernel::bytes);
  json["flops"] = report.total(&Kernel::flops);
  json["weight_bytes"] = report.weight_bytes;
  json["state_bytes"] = report.state_bytes;
  json["arena_bytes"] = report.arena_bytes;
  if (report.timing) add_timing(json, *report.timing);
  for (const char* list : {"costs", "kernels", "arena"}) json[list] = Json::array();
  for (const auto& [message, modules] : report.costs) {
    Json& cost = json["costs"].emplace_back();
    cost["message"] = message;
    cost["modules"] = for_page ? fold_paths(modules) : modules;
  }
  for (const Kernel& kernel : report.kernels) json["kernels"].push_back(json_of(kernel));
  for (const auto& [offset, bytes, first, last] : report.arena) {
    Json& temporary = json["arena"].emplace_back();
    temporary["offset"] = offset;
    temporary["bytes"] = bytes;
    temporary["first"] = first;
    temporary["last"] = last;
  }
  if (!for_page) return json;
  json["codes"] = mapped(report.codes, [](const program::Code& code) { return code.source; });
  json["groups"] = Json::array();
  for (const Group& group : fold(report)) {
    Json& folded = json["groups"].emplace_back();
    folded["modules"] = join(modules_of(group));
    folded["kernels"] =
        mapped(group, [&](const Kernel* one) { return one - report.kernels.data(); });
  }
  return json;
}

Json json_of(const Diff& diff, bool for_page) {
  Json json;
  json["title"] = diff.title;
  json["findings"] = diff.findings;
  json["entries"] = Json::array();
  for (const EntryDiff& entry : diff.entries) {
    Json& both = json["entries"].emplace_back();
    both["name"] = entry.name;
    both["changes"] = Json::array();
    for (const auto& [before, after, is_tuning] : entry.changes) {
      Json& change = both["changes"].emplace_back();
      change["before"] = before < 0 ? Json() : Json(before);
      change["after"] = after < 0 ? Json() : Json(after);
      change["tuning"] = is_tuning;
    }
    both["before"] = json_of(entry.before, for_page);
    both["after"] = json_of(entry.after, for_page);
  }
  return json;
}

std::string dumped(const Json& json, int indent) {
  return json.dump(indent, ' ', true, Json::error_handler_t::replace);
}

std::string page_of(const Json& json) {
  std::string data;  // Without a `<`, no name can end the element that holds it.
  for (const char letter : dumped(json, -1))
    data += letter == '<' ? "\\u003c" : std::string(1, letter);
  const auto file = [](std::string_view name) {
    return std::ranges::find(page_files(), name, &EmbeddedFile::name)->content;
  };
  return text(file("page.html"), file("page.css"), data, file("page.js"));
}

}  // namespace

std::string to_json(const Report& report) { return dumped(json_of(report, false), 2) + "\n"; }
std::string to_json(const Diff& diff) { return dumped(json_of(diff, false), 2) + "\n"; }
std::string to_html(const Report& report) { return page_of(json_of(report, true)); }
std::string to_html(const Diff& diff) { return page_of(json_of(diff, true)); }

}  // namespace flyback::report
