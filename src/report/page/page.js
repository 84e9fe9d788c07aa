// Draws a report, or a diff of two, from the JSON in the page. Whatever comes from a model goes in
// as a text node, and never as markup.
"use strict";

const SHAPES = new Set(["svg", "rect", "circle", "line", "polyline", "text", "title"]);

function make(tag, attributes, ...children) {
  const element = SHAPES.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat(Infinity)) element.append(child);
  return element;
}

const card = (title, hint, ...body) =>
  make("section", {}, make("h2", {}, title, make("small", {}, hint)), body);
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const most = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const kindOf = (kernel) =>
  ["contraction", "attention", "rows"].includes(kernel.kind) ? kernel.kind : "other";

function quantity(value, unit = "") {
  const power = value > 0 ? Math.min(Math.max(Math.floor(Math.log10(value) / 3), -3), 5) : 0;
  const prefix = ["n", "\u00b5", "m", "", "k", "M", "G", "T", "P"][power + 3];
  return `${Number((value / 1000 ** power).toPrecision(3))} ${prefix}${unit}`.trim();
}

// Charts. Each mark lists the kernels that it stands for.

function mark(tag, attributes, report, kernels, tip) {
  const style = `mark ${kindOf(report.kernels[kernels[0]])}`;
  return make(tag, { ...attributes, class: style, "data-kernels": kernels.join(" ") }, make("title", {}, tip));
}

const label = (x, y, anchor, words) => make("text", { x, y, "text-anchor": anchor }, words);
const chart = (name, width, height, ...parts) =>
  make("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": name }, parts);

function timeline(report, width) {
  const [measure, unit] = report.latency ? ["seconds", "s"] : ["bytes", "B"];
  const total = sum(report.kernels, (kernel) => kernel[measure]) || 1;
  const lanes = ["contraction", "attention", "rows", "other"].filter((kind) =>
    report.kernels.some((kernel) => kindOf(kernel) === kind));
  const left = 76, span = width - left, bottom = 18 * lanes.length;
  let start = 0;
  const bars = report.kernels.map((kernel, i) => {
    const x = left + (span * start) / total;
    start += kernel[measure];
    const box = { x, y: 18 * lanes.indexOf(kindOf(kernel)), height: 16,
      width: Math.max((span * kernel[measure]) / total - 0.4, 1) };
    return mark("rect", box, report, [i], `${kernel.module}\n${kernel.name}\n${quantity(kernel[measure], unit)}`);
  });
  const ticks = [0, 1, 2, 3, 4].map((i) => label(left + (span * i) / 4, bottom + 12,
    i === 0 ? "start" : i === 4 ? "end" : "middle", quantity((total * i) / 4, unit)));
  const names = lanes.map((kind, i) => label(0, 18 * i + 12, "start", kind));
  const hint = report.latency ? "in order, without overlap" : "by bytes moved; flyback bench --html gives times";
  return card("Timeline", hint, chart("timeline", width, bottom + 16, names, bars, ticks));
}

/** Rates against intensity if the kernels were timed, and otherwise FLOPs against bytes. */
function roofline(report) {
  const width = 640, height = 240, left = 84, bottom = height - 20, strip = 44;
  const limits = report.roofline, peaks = Object.entries(limits?.flops_per_second ?? {});
  const points = report.groups.map(({ kernels, modules }) => {
    const kernel = report.kernels[kernels[0]], bytes = Math.max(kernel.bytes, 1);
    const weight = sum(kernels, (i) => report.kernels[i][limits ? "seconds" : "bytes"]);
    const seconds = weight / kernels.length;
    return { kernels, modules, kernel, weight, x: kernel.flops / bytes,
      y: limits ? (kernel.flops || bytes) / seconds : kernel.flops || bytes };
  });
  const heavy = points.filter((point) => point.x > 0);
  const xs = [1, 10, ...heavy.map((point) => point.x)];
  const ys = points.map((point) => point.y);
  if (limits) {
    xs.push(...peaks.map(([, rate]) => (2 * rate) / limits.bytes_per_second));
    ys.push(limits.bytes_per_second, ...peaks.map(([, rate]) => 1.5 * rate));
  }
  const axis = (values, from, to) => {
    const low = Math.floor(Math.log10(least(values))), high = Math.floor(Math.log10(most(values))) + 1;
    const step = Math.ceil((high - low) / 6), ticks = [];
    for (let power = low; power <= high; power += step) ticks.push(10 ** power);
    return { ticks, low: 10 ** low, high: 10 ** high,
      at: (value) => from + ((to - from) * (Math.log10(value) - low)) / (high - low) };
  };
  const x = axis(xs, left + strip, width - 16), y = axis(ys, bottom, 8);
  const parts = [
    y.ticks.map((tick) => [
      make("line", { class: "grid", x1: left, x2: width - 16, y1: y.at(tick), y2: y.at(tick) }),
      label(left - 6, y.at(tick) + 4, "end", quantity(tick, limits ? "FLOP/s" : "FLOP"))]),
    x.ticks.map((tick) => [
      make("line", { class: "grid", x1: x.at(tick), x2: x.at(tick), y1: 8, y2: bottom }),
      label(x.at(tick), height - 4, "middle", quantity(tick))]),
    label(left + strip / 2 - 6, height - 4, "middle", "none"),
  ];
  const roof = (...corners) => make("polyline", { class: "roof", points: corners.join(" ") });
  if (limits) {
    const rate = limits.bytes_per_second, start = Math.max(x.low, y.low / rate);
    parts.push(roof([left, y.at(rate)], [left + strip - 12, y.at(rate)]),
      label(left, y.at(rate) - 4, "start", quantity(rate, "B/s")));
    for (const [name, peak] of peaks) {
      parts.push(roof([x.at(start), y.at(start * rate)], [x.at(peak / rate), y.at(peak)], [x.at(x.high), y.at(peak)]),
        label(width - 18, y.at(peak) - 3, "end", `${name} ${quantity(peak, "FLOP/s")}`));
    }
  }
  const heaviest = most(points.map((point) => point.weight)) || 1;
  for (const point of points.sort((a, b) => b.weight - a.weight)) {
    const place = { cx: point.x > 0 ? x.at(point.x) : left + strip / 2 - 6, cy: y.at(point.y),
      r: 3 + 7 * Math.sqrt(point.weight / heaviest) };
    const tip = quantity(point.y, (point.x > 0 ? "FLOP" : "B") + (limits ? "/s" : ""));
    parts.push(mark("circle", place, report, point.kernels, `${point.modules}\n${point.kernel.name}\n${tip}`));
  }
  const hint = `${limits ? "" : "not timed: work "}against FLOPs a byte; with no GEMM, bytes count`;
  return card("Roofline", hint, chart("roofline", width, height, parts));
}

function arena(report) {
  const width = 640, height = 240, left = 60, bottom = height - 20;
  const size = most([1, ...report.arena.map((held) => held.offset + held.bytes)]);
  const x = (launch) => left + ((width - left) * launch) / report.kernels.length;
  const y = (offset) => bottom - ((bottom - 8) * offset) / size;
  const blocks = report.arena.map(({ offset, bytes, first, last }) => mark("rect",
    { x: x(first), y: y(offset + bytes), width: Math.max(x(last + 1) - x(first) - 0.4, 1),
      height: Math.max(y(offset) - y(offset + bytes) - 0.4, 1) },
    report, [first], `${quantity(bytes, "B")} from ${report.kernels[first].module}\nlaunches ${first} to ${last}`));
  const ticks = (report.arena.length ? [0, 0.5, 1] : [0]).map((share) => [
    make("line", { class: "grid", x1: left, x2: width, y1: y(share * size), y2: y(share * size) }),
    label(left - 6, y(share * size) + 4, "end", quantity(share * size, "B"))]);
  return card("Arena", "each temporary, from the launch that makes it to its last use",
    chart("arena", width, height, ticks, blocks, label(left, height - 4, "start", "launch 0"),
      label(width, height - 4, "end", `${report.kernels.length}`)));
}

// Text.

function summary(report) {
  const figures = [
    ...(report.latency ? [[quantity(report.latency.median, "s"), "median"], [quantity(report.latency.p99, "s"), "p99"]] : []),
    [report.kernels.length, "launches"], [quantity(report.bytes, "B"), "moved"],
    [quantity(report.flops), "FLOPs"], [quantity(report.weight_bytes, "B"), "weights"],
    [quantity(report.state_bytes, "B"), "state"], [quantity(report.arena_bytes, "B"), "arena"],
    [report.arch, report.device]];
  return [
    make("div", { class: "figures" }, figures.map(([value, name]) =>
      make("div", { class: "faint" }, make("b", { style: "color: var(--ink)" }, value), name))),
    report.notes.map((note) => make("p", { class: "faint" }, note)),
    report.costs.map(({ modules, message }) =>
      make("p", { class: "cost" }, modules.length ? `${modules.join(", ")}: ${message}` : message))];
}

/** `columns` has a heading, a class, and a function from an item to its cell. */
function table(items, columns, attributesOf) {
  return make("div", { class: "scroll" }, make("table", {},
    make("thead", {}, make("tr", {}, columns.map(([name, style]) => make("th", { class: style === "number" ? style : "" }, name)))),
    make("tbody", {}, items.map((item, i) => make("tr", { tabindex: 0, ...attributesOf(item, i) },
      columns.map(([, style, cell]) => make("td", { class: style }, cell(item))))))));
}

const dotted = (kernel, words) => make("span", { class: `dot ${kindOf(kernel)}`, title: words }, words);

function kernelTable(report, groups) {
  const first = (group) => report.kernels[group.kernels[0]];
  const mean = (group, field) => sum(group.kernels, (i) => report.kernels[i][field]) / group.kernels.length;
  const total = sum(report.kernels, (kernel) => kernel.seconds);
  const timed = [
    ["share", "number", (group) => percent((mean(group, "seconds") * group.kernels.length) / total)],
    ["each", "number", (group) => quantity(mean(group, "seconds"), "s")],
    ["roofline", "number", (group) => percent(mean(group, "roofline_share"))]];
  return card("Kernels", "repeated layers are folded", table(groups, [
    ["module", "", (group) => dotted(first(group), group.modules)],
    ["runs", "number", (group) => group.kernels.length],
    ...(report.latency ? timed : []),
    ["bytes", "number", (group) => quantity(first(group).bytes, "B")],
    ["FLOPs", "number", (group) => quantity(first(group).flops)],
    ["dtypes", "", (group) => first(group).dtypes],
    ["kernel", "name", (group) => first(group).name],
  ], (group) => ({ "data-kernels": group.kernels.join(" ") })));
}

function facts(report, index) {
  const kernel = report.kernels[index];
  const buffers = (list) => list.map((b) => `${b.name} (${b.dtype}, ${quantity(b.bytes, "B")})`).join(", ");
  const rows = [
    ["work", `${kernel.kind} ${kernel.shape}: ${quantity(kernel.bytes, "B")}, ${quantity(kernel.flops, "FLOP")}`],
    ["time", kernel.seconds && `${quantity(kernel.seconds, "s")}, ${percent(kernel.roofline_share)} of its ${kernel.bound_by} roofline`],
    ["tile", `${kernel.tile} (${kernel.tuned ? "tuned" : "not tuned"})`],
    ["launch", `${kernel.blocks} \u00d7 ${kernel.threads} threads, ${quantity(kernel.scratch_bytes, "B")} of scratch`],
    ["reads", buffers(kernel.reads)], ["writes", buffers(kernel.writes)],
    ["not fused", kernel.not_fused_because && `with the kernel before it: ${kernel.not_fused_because}`]];
  return card(kernel.name, `launch ${index}`,
    kernel.costs.map((cost) => make("p", { class: "cost" }, cost)),
    kernel.sources.map((site) => make("div", { class: "site" },
      make("p", { class: "faint" }, `${site.module || "(model)"} at ${site.line}`),
      make("code", {}, site.statement), make("p", { class: "faint" }, site.ops.join(", ")))),
    make("dl", {}, rows.filter(([, value]) => value).map(([name, value]) => [make("dt", {}, name), make("dd", {}, value)])));
}

/** Lines that `other` lacks get the class `style`. */
function code(source, other = source, style = "") {
  const known = new Set(other.split("\n"));
  return card("Generated code", "", make("pre", { class: "code" },
    source.split("\n").map((line) => make("span", { class: known.has(line) ? "" : style }, line))));
}

// Pages.

function onPick(root, attribute, pick) {
  const handle = (event) => {
    const target = event.target.closest(`[${attribute}]`);
    if (target && (event.type === "click" || event.key === "Enter")) pick(parseInt(target.getAttribute(attribute), 10));
  };
  root.addEventListener("click", handle);
  root.addEventListener("keydown", handle);
}

const kernelsOf = (element) => element.getAttribute("data-kernels").split(" ").map(Number);

function highlight(root, kernels) {
  const picked = new Set(kernels);
  for (const element of root.querySelectorAll("[data-kernels]"))
    element.classList.toggle("picked", kernelsOf(element).some((i) => picked.has(i)));
}

function reportPage(report) {
  const root = make("main", {}, summary(report));
  if (!report.kernels.length) return root;
  const weight = (group) => sum(group.kernels, (i) => report.kernels[i].seconds ?? report.kernels[i].bytes);
  const byWeight = [...report.groups].sort((a, b) => weight(b) - weight(a));
  const detail = make("div", { class: "detail" });
  root.append(timeline(report, 1320), make("div", { class: "pair" }, roofline(report), arena(report)),
    kernelTable(report, report.latency ? byWeight : report.groups), detail);
  const pick = (index) => {
    detail.replaceChildren(facts(report, index), code(report.codes[report.kernels[index].code]));
    highlight(root, report.groups.find((group) => group.kernels.includes(index)).kernels);
  };
  onPick(root, "data-kernels", pick);
  pick(byWeight[0].kernels[0]);
  return root;
}

function entryPage(entry, isOneOfSeveral) {
  const sides = ["before", "after"], detail = make("div", { class: "pair" });
  const kernel = (change, side) => entry[side].kernels[change[side] ?? -1];
  const source = (change, side) => entry[side].codes[kernel(change, side)?.code];
  const both = (change, of) => [...new Set(sides.map((side) => kernel(change, side) ? of(kernel(change, side)) : "none"))].join(" \u21d2 ");
  const columns = sides.map((side) => make("div", {}, card(entry[side].title, side, summary(entry[side])),
    entry[side].kernels.length ? [timeline(entry[side], 640), roofline(entry[side]), arena(entry[side])] : []));
  const changes = table(entry.changes, [
    ["module", "", (change) => { const one = kernel(change, "after") ?? kernel(change, "before"); return dotted(one, one.module || "(model)"); }],
    ["change", "", (change) => change.tuning ? "tuning" : change.before === null ? "added" : change.after === null ? "removed" : "changed"],
    ["dtypes", "", (change) => both(change, (one) => one.dtypes)],
    ["bytes", "number", (change) => both(change, (one) => quantity(one.bytes, "B"))],
    ["shape", "", (change) => both(change, (one) => one.shape)],
  ], (_, i) => ({ "data-change": i }));
  const root = make("main", {}, isOneOfSeveral ? make("h1", {}, entry.name) : [], make("div", { class: "pair" }, columns),
    entry.changes.length ? card("Kernels that differ", "the charts show the others in grey", changes) : [], detail);

  const show = (change) => {
    const each = (draw) => sides.map((side, i) => (kernel(change, side) ? draw(side, i) : make("div", {})));
    detail.replaceChildren(...each((side) => facts(entry[side], change[side])),
      ...each((side, i) => code(source(change, side), source(change, sides[1 - i]), ["removed", "added"][i])));
    sides.forEach((side, i) => highlight(columns[i], [change[side]]));
    changes.querySelectorAll("tbody tr").forEach((row, i) => row.classList.toggle("picked", entry.changes[i] === change));
  };
  sides.forEach((side, i) => {
    const changed = new Set(entry.changes.map((change) => change[side]));
    for (const element of changed.size ? columns[i].querySelectorAll(".mark") : [])
      element.classList.toggle("unchanged", !kernelsOf(element).some((k) => changed.has(k)));
    onPick(columns[i], "data-kernels", (index) => show(entry.changes.find((change) => change[side] === index) ?? { [side]: index }));
  });
  onPick(root, "data-change", (i) => show(entry.changes[i]));
  if (entry.changes.length) show(entry.changes[0]);
  return root;
}

const data = JSON.parse(document.getElementById("data").textContent);
document.title = `${data.title} \u00b7 Flyback`;
document.body.append(make("h1", {}, data.title));
if (data.entries) {
  document.body.append(card("What differs", "", make("pre", {}, data.findings.join("\n") || "Nothing.")),
    ...data.entries.map((entry) => entryPage(entry, data.entries.length > 1)));
} else {
  document.body.append(reportPage(data));
}
