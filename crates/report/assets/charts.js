// Draws the charts. The page's scripts run in one scope. Names from telemetry are only ever
// set as text, here and by uPlot.
const data = JSON.parse(document.getElementById("chart-data").textContent);
const boxes = [...document.querySelectorAll(".chart")];
const whole = { min: data.start + data.offset, max: data.start + data.offset + data.step * data.buckets };
const dashes = [[], [6, 3], [2, 2], [9, 3, 2, 3]];
const colour = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(name);
// The room that an incident's number takes above a chart, in CSS pixels.
const MARK = { width: 26, lane: 30 };
// A fine-grained line goes on through a gap of so many seconds, or of so many steps.
const BRIDGED = { seconds: 30, steps: 3 };
// A smoothed line shows the mean over about so many pixels, and so each value once it is zoomed far enough.
const SMOOTHED_PIXELS = 16;

const clock = (options) => {
  const format = new Intl.DateTimeFormat("sv-SE", { timeZone: data.zone, ...options });
  return (seconds) => format.format(seconds * 1000);
};
const day = clock({ dateStyle: "short" });
const minute = clock({ timeStyle: "short" });
const second = clock({ timeStyle: "medium" });
// On an incident's page the other incidents stand back.
const isOther = (number) => data.own != null && number !== data.own;
const isDaily = data.step >= 86400;
const isLong = whole.max - whole.min > 90000;
// Where the charts span several days, a time of day says which at midnight.
const dayOrMinute = (time) => (isLong && minute(time) === "00:00" ? day(time) : minute(time));
const ticks = (_plot, values, _axis, _space, step) => values.map(step >= 86400 ? day : step >= 60 ? dayOrMinute : second);
const moment = (time) => (time == null ? "" : isDaily ? day(time) : isLong ? `${day(time)} ${minute(time)}` : second(time));

function figure(value, unit) {
  if (value == null) return "–";
  unit = unit.trim();
  const short = (number) => number.toLocaleString("en", number >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
  if (unit === "ms" && value >= 1000) return `${short(value / 1000)} s`;
  return short(value) + (unit === "" || unit === "%" ? unit : ` ${unit}`);
}

// Moves numbers apart, to both sides, until none covers another.
function spread(marks, width) {
  const all = marks.map((mark) => ({ ...mark, x: 0 })).sort((a, b) => a.middle - b.middle);
  let edge = -Infinity;
  for (const mark of all) mark.x += (edge = Math.max(mark.middle, edge + MARK.width)) / 2;
  edge = Infinity;
  for (const mark of all.reverse()) mark.x += (edge = Math.min(mark.middle, edge - MARK.width)) / 2;
  return all.every(({ x, middle }) => Math.abs(x - middle) <= MARK.width && x <= width + MARK.width / 2) ? all : null;
}

// The incidents in view whose numbers fit near their bands, the larger first. `middle` is the band's place, and `x` the number's.
function marks(plot) {
  const { min, max } = plot.scales.x;
  let shown = [];
  for (const incident of data.incidents.toSorted((a, b) => isOther(a.number) - isOther(b.number))) {
    const [start, end] = [Math.max(incident.start + data.offset, min), Math.min(incident.end + data.offset, max)];
    const middle = plot.valToPos((start + end) / 2, "x");
    if (start <= end) shown = spread([...shown, { incident, middle }], plot.bbox.width / uPlot.pxRatio) ?? shown;
  }
  return shown;
}

function drawIncidents(plot) {
  const { ctx, bbox } = plot;
  const ratio = uPlot.pxRatio;
  const shown = marks(plot);
  ctx.save();
  // The bands of one colour are filled as one shape, so those that overlap are no darker.
  for (const isAside of [true, false]) {
    ctx.fillStyle = colour(isAside ? "--other-band" : "--band")();
    ctx.beginPath();
    for (const { start, end } of data.incidents.filter(({ number }) => isOther(number) === isAside)) {
      const [left, right] = [start, end].map((time) => plot.valToPos(time + data.offset, "x", true));
      const [from, to] = [Math.max(left, bbox.left), Math.min(right, bbox.left + bbox.width)];
      if (from <= to) ctx.rect(from, bbox.top, Math.max(to - from, 2 * ratio), bbox.height);
    }
    ctx.fill();
  }
  ctx.strokeStyle = colour("--quiet")();
  ctx.lineWidth = ratio;
  ctx.setLineDash([]);
  ctx.beginPath();
  for (const { x, middle } of shown) {
    ctx.moveTo(bbox.left + x * ratio, bbox.top - 8 * ratio);
    ctx.lineTo(bbox.left + middle * ratio, bbox.top);
  }
  ctx.stroke();
  ctx.restore();
  for (const [number, link] of plot.links) {
    const mark = shown.find(({ incident }) => incident.number === number);
    link.hidden = !mark;
    link.style.left = `${mark?.x ?? 0}px`;
  }
}

// The keyboard reaches the incidents' numbers on the first chart only, since all charts have the same.
function addLinks(plot) {
  const lane = Object.assign(document.createElement("div"), { className: "lane" });
  plot.links = new Map(data.incidents.map(({ number, title, page }) => {
    const link = Object.assign(document.createElement("a"), { className: isOther(number) ? "badge other" : "badge", textContent: number, title });
    link.setAttribute("href", page);
    if (!boxes[0].contains(plot.root)) link.tabIndex = -1;
    lane.append(link);
    return [number, link];
  }));
  plot.over.before(lane);
  plot.hooks.setSize.push(() => (lane.style.left = plot.over.style.left));
}

const drawBudget = (budget) => (plot) => {
  if (!budget) return;
  const { ctx, bbox } = plot;
  const [ratio, y] = [uPlot.pxRatio, plot.valToPos(budget, "y", true)];
  ctx.save();
  ctx.strokeStyle = ctx.fillStyle = colour("--bad")();
  ctx.lineWidth = ratio;
  ctx.setLineDash([5 * ratio, 4 * ratio]);
  ctx.beginPath();
  ctx.moveTo(bbox.left, y);
  ctx.lineTo(bbox.left + bbox.width, y);
  ctx.stroke();
  Object.assign(ctx, { font: `600 ${12 * ratio}px system-ui, sans-serif`, textAlign: "right", textBaseline: "bottom" });
  Object.assign(ctx, { strokeStyle: colour("--paper")(), lineWidth: 3 * ratio, lineJoin: "round" });
  ctx.setLineDash([]);
  for (const draw of ["strokeText", "fillText"]) ctx[draw](`budget ${figure(budget, "ms")}`, bbox.left + bbox.width - 4, y - 2);
  ctx.restore();
};

function range(chart) {
  if (chart.unit === "%") return [0, 105];
  if (chart.unit === "°C") return (_plot, min, max) => [Math.min(min ?? 30, 30), Math.max(max ?? 95, 95)];
  return (_plot, _min, max) => [0, 1.15 * Math.max(max ?? 0, chart.budget_ms ?? 0) || 1];
}

// A culprit is red and thick. The others differ in their dashes as well as their colours.
function line(chart, label, n) {
  const value = (_plot, own, _series, at) => (at == null ? "" : figure(own, chart.unit));
  if (chart.range?.includes(n)) return { label, value, stroke: colour("--range"), dash: dashes[0], width: 1, points: { show: false } };
  const [culprit, peer] = [chart.culprits.indexOf(n), n - chart.culprits.filter((at) => at < n).length];
  const palette = chart.culprits.length ? [0, 5, 3, 2, 7, 6] : [0, 1, 2, 3, 4, 5, 6, 7];
  const stroke = colour(culprit >= 0 ? "--bad" : `--line-${palette[peer % palette.length]}`);
  const isAlone = (all, at) => all[at] != null && [all[at - 1], all[at + 1]].every((other) => other === null);
  return {
    label,
    stroke,
    dash: dashes[(culprit >= 0 ? culprit : peer) % dashes.length],
    width: culprit >= 0 || (chart.range && n === 0) ? 2 : chart.culprits.length ? 1 : 1.5,
    show: label !== chart.hidden,
    value,
    // A value between two gaps has no line, so it gets a dot.
    points: {
      show: false,
      size: 4,
      fill: stroke,
      filter: (plot, series) => {
        const all = [null, ...plot.data[series], null];
        return plot.data[0].flatMap((_, at) => (isAlone(all, at + 1) ? [at] : []));
      },
    },
  };
}

function options(chart, box, lane) {
  const axis = { stroke: colour("--quiet"), grid: { stroke: colour("--rule"), width: 1 }, ticks: { show: false } };
  const series = chart.series.map(([label], n) => line(chart, label, n));
  box.style.setProperty("--value", `${{ MHz: 80, "%": 58, "°C": 58 }[chart.unit] ?? 68}px`);
  return {
    width: box.clientWidth,
    height: (chart.budget_ms || chart.range ? 200 : 160) + lane,
    bands: chart.range ? [{ series: chart.range.map((n) => n + 1), fill: colour("--range") }] : [],
    padding: [lane || 10, 26, null, null],
    tzDate: (seconds) => uPlot.tzDate(new Date(seconds * 1000), data.zone),
    // Only moves are shared. A chart that heard of another's drag would zoom a second time.
    cursor: { sync: { key: "time", setSeries: false, filters: { pub: (type) => type !== "mousedown" && type !== "mouseup" } }, y: false, drag: { setScale: false, x: !chart.is_apart }, bind: { dblclick: () => null } },
    legend: { markers: { dash: (_plot, n) => ["solid", "dashed", "dotted", "dashed"][dashes.indexOf(series[n - 1].dash)] } },
    scales: { x: { ...whole }, y: { range: range(chart) } },
    axes: [
      { ...axis, size: 28, space: 80, values: ticks, ...(isDaily && { incrs: [1, 2, 7, 14, 28, 91].map((days) => days * 86400) }) },
      { ...axis, size: 62, values: (_plot, values) => values.map((value) => (chart.unit === "MHz" ? figure(value / 1000, "GHz") : figure(value, chart.unit))) },
    ],
    series: [{ label: "time", class: isDaily || isLong ? "date" : "time", value: (_plot, time) => moment(time) }, ...series],
    hooks: { init: [addLinks], setSize: [], drawAxes: [drawIncidents], draw: [drawBudget(chart.budget_ms)], setSelect: [] },
  };
}

// uPlot breaks a line at null, and draws it through undefined.
function bridged(values, step) {
  const most = Math.max(BRIDGED.steps, BRIDGED.seconds / step);
  let last = -Infinity;
  values.forEach((value, at) => {
    if (value === null) return;
    if (at - last - 1 <= most) values.fill(undefined, last + 1, at);
    last = at;
  });
  return values;
}

// Each value becomes the mean of those within `reach` of it.
function smoothed(values, reach) {
  return values.map((value, at) => {
    const near = values.slice(Math.max(at - reach, 0), at + reach + 1).filter((other) => other != null);
    return value == null ? value : near.reduce((sum, other) => sum + other) / near.length;
  });
}

function overTime(chart, box) {
  const grid = chart.grid ?? data;
  const times = Array.from({ length: grid.buckets }, (_, n) => grid.start + data.offset + (n + 0.5) * grid.step);
  // The last step may hold only the end of the last verification, so its being empty says nothing.
  const empty = (at) => (chart.shape === "counts" && at < grid.buckets - 1 ? 0 : null);
  const lines = chart.series.map(([, values]) => times.map((_, at) => values[at] ?? empty(at)));
  if (chart.grid && !chart.is_apart) lines.forEach((values) => bridged(values, grid.step));
  const plot = new uPlot(options(chart, box, data.incidents.length ? MARK.lane : 0), [times, ...lines], box);
  plot.isApart = chart.is_apart;
  if (plot.isApart) plot.setScale("x", { min: whole.min, max: whole.min + grid.step * grid.buckets });
  plot.show = ({ min, max }) => plot.batch(() => {
    const reach = Math.floor((SMOOTHED_PIXELS / 2) * ((max - min) / grid.step / plot.width));
    if (chart.is_smoothed) plot.setData([times, ...lines.map((values) => smoothed(values, reach))], false);
    plot.setScale("x", { min, max });
  });
  return plot;
}

function scatter(chart, box) {
  const [[xLabel, xs], [, ys]] = chart.series;
  const observed = xs.map((x, at) => [x, ys[at], null]).filter(([x, y]) => x != null && y != null);
  const predicted = (chart.curve ?? []).map(([x, y]) => [x, null, y]);
  const points = [...observed, ...predicted].sort((a, b) => a[0] - b[0]);
  const all = options({ ...chart, series: [chart.series[1], ["predicted, at a steady load"]] }, box, 0);
  Object.assign(all.series[2], { spanGaps: true, width: 2, points: { show: false }, show: predicted.length > 0 });
  all.scales.x = { time: false, range: (_plot, _min, max) => [0, 1.05 * max || 1] };
  all.axes[0].values = (_plot, values) => values.map((value) => figure(value, ""));
  all.series[0] = { label: xLabel, value: (_plot, value) => (value == null ? "" : figure(value, "")) };
  Object.assign(all.series[1], { paths: () => null, points: { show: true, size: 5, fill: colour("--line-0") } });
  Object.assign(all, { cursor: { y: false, drag: { x: false } }, hooks: { draw: all.hooks.draw } });
  return new uPlot(all, [0, 1, 2].map((at) => points.map((point) => point[at])), box);
}

const plots = data.charts.map((chart, n) => (chart.shape === "scatter" ? scatter : overTime)(chart, boxes[n]));

function refit() {
  plots.forEach((plot, n) => plot.batch(() => plot.setSize({ width: boxes[n].clientWidth, height: plot.height })));
}
addEventListener("resize", refit);
for (const media of ["print", "(prefers-color-scheme: dark)"]) matchMedia(media).addEventListener("change", refit);
// The charts have made the page longer, which may have brought a scroll bar.
requestAnimationFrame(refit);
