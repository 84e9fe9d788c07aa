#include "codegen/search.h"

namespace flyback::codegen {

void emit_searches(Printer& out, const std::vector<Store>& stores) {
  for (const Scalar search : loops::all_of_kind(out.pool().roots_of(stores), loops::Kind::Search)) {
    const std::string low = out.fresh("low");
    out.hoist(search->operands, {loops::kK});
    out.line("Index {} = 0;", low);
    // These are eager's probes, so the two also agree where a NaN breaks the order.
    out.open("for (Index count = {}; count > 0;)", out.index(search->extent()));
    out.line("const Index k = {} + (count >> 1);", low);
    out.line("const Index passes = {};", out.value(search->operands[0]));
    out.line("{} += -passes & ((count >> 1) + 1);", low);
    out.line("count = (count - passes) >> 1;");
    out.close();
    out.bind(search, text("i64({})", low));
  }
}

}  // namespace flyback::codegen
