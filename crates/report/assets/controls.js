// Zooms and reads the charts by mouse, keyboard and touch. All charts share one cursor and one zoom.
// The zoom is kept in the page's address, and handed on through the links to the other pages.
const timed = plots.filter((plot) => plot.scales.x.time && !plot.isApart);
const narrowest = Math.min(whole.max - whole.min, 4 * Math.min(...data.charts.map((chart) => (chart.grid ?? data).step)));
const announcer = Object.assign(document.createElement("p"), { className: "unseen", ariaLive: "polite" });
let view = whole;

function zoom(min, max) {
  const width = Math.min(Math.max(max - min, narrowest), whole.max - whole.min);
  const start = Math.min(Math.max((min + max - width) / 2, whole.min), whole.max - width);
  view = { min: start, max: start + width };
  for (const plot of timed) plot.show(view);
}

function zoomAround(time, factor, from = view) {
  zoom(time - (time - from.min) * factor, time + (from.max - time) * factor);
}

const kept = () => new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");

function handOn() {
  const all = kept();
  all.delete("detail");
  for (const link of document.querySelectorAll('a[href*=".html"]:not([href*="/"])')) {
    link.setAttribute("href", link.getAttribute("href").split("#")[0] + (`${all}` && `#${all}`));
  }
}

function remember() {
  const all = kept();
  if (view.max - view.min < whole.max - whole.min) all.set(data.zoom_key, `${Math.round(view.min)}-${Math.round(view.max)}`);
  else all.delete(data.zoom_key);
  history.replaceState(null, "", location.href.split("#")[0] + (`${all}` && `#${all}`));
  handOn();
}

function restore() {
  const [min, max] = (kept().get(data.zoom_key) ?? "").split("-").map(Number);
  if (min < max) zoom(min, max);
  // A jump to a section has replaced the address, and the zoom stays.
  else if (view !== whole) remember();
  handOn();
}

function readAt(plot, left) {
  plot.chosen = null;
  plot.setCursor({ left, top: 10 }, true, true);
}

function read(plot, index) {
  const at = Math.min(Math.max(index, 0), plot.data[0].length - 1);
  const x = plot.data[0][at];
  if (timed.includes(plot) && (x < view.min || x > view.max)) {
    zoom(x - (view.max - view.min) / 2, x + (view.max - view.min) / 2);
  }
  readAt(plot, plot.valToPos(x, "x"));
  // Points of a scatter may share their place, so the cursor cannot tell which of them is meant.
  if (!plot.scales.x.time) plot.setLegend({ idx: (plot.chosen = at) });
  const rows = [...plot.root.querySelectorAll(".u-series:not(.u-off)")];
  announcer.textContent = rows.map((row) => [...row.children].map((cell) => cell.textContent).join(" ")).join(", ");
}

function peak(plot) {
  const [first, last] = plot.series[0].idxs;
  const height = (at) => Math.max(...plot.series.map(({ show }, n) => (n && show ? plot.data[n][at] ?? 0 : 0)));
  let best = first;
  for (let at = first; at <= last; at++) if (height(at) > height(best)) best = at;
  return best;
}

// The middle of the page's own incident if that is in view, and else of the view.
function centre() {
  const own = data.incidents.find(({ number }) => number === data.own);
  const time = own && (own.start + own.end) / 2 + data.offset;
  return time > view.min && time < view.max ? time : (view.min + view.max) / 2;
}

// Does what a key asks for, and tells whether it asks for anything.
function press(key, plot, stride = 1) {
  const at = plot?.chosen ?? plot?.cursor.idx;
  const middle = at == null || !timed.includes(plot) ? centre() : plot.data[0][at];
  const pan = (share) => zoom(view.min + share * (view.max - view.min), view.max + share * (view.max - view.min));
  const zoomBy = (factor) => () => {
    zoomAround(middle, factor);
    if (at != null) read(plot, at);
  };
  const act = {
    "+": zoomBy(0.5),
    "=": zoomBy(0.5),
    "-": zoomBy(2),
    0: () => zoom(whole.min, whole.max),
    PageUp: () => pan(-0.5),
    PageDown: () => pan(0.5),
    ArrowLeft: () => read(plot, at == null ? plot.series[0].idxs[1] : at - stride),
    ArrowRight: () => read(plot, at == null ? plot.series[0].idxs[0] : at + stride),
    p: () => read(plot, peak(plot)),
  }[key.length === 1 ? key.toLowerCase() : key];
  if (!act) return false;
  const before = view;
  act();
  if (view !== before) remember();
  return true;
}

function listenToKeys(plot, box) {
  box.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (press(event.key, plot, event.shiftKey ? 10 : 1)) event.preventDefault();
  });
  // Each name in the legend is a switch for its line.
  [...plot.root.querySelectorAll(".u-series th")].forEach((name, n) => {
    if (n === 0) return;
    Object.assign(name, { tabIndex: 0, role: "switch", ariaChecked: plot.series[n].show });
    name.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      plot.setSeries(n, { show: !plot.series[n].show });
    });
    (plot.hooks.setSeries ??= []).push(() => (name.ariaChecked = plot.series[n].show));
  });
}

function listenToTouches(plot) {
  const places = (event) => [...event.touches].map((touch) => touch.clientX - plot.over.getBoundingClientRect().left);
  let pinch = null;
  const follow = (event) => {
    const [a, b] = places(event);
    if (b == null || !timed.includes(plot)) return readAt(plot, Math.min(Math.max(a, 0), plot.over.clientWidth));
    const apart = Math.max(Math.abs(a - b), 20);
    pinch ??= { apart, view, time: plot.posToVal((a + b) / 2, "x") };
    zoomAround(pinch.time, pinch.apart / apart, pinch.view);
  };
  for (const type of ["touchstart", "touchmove"]) plot.over.addEventListener(type, follow, { passive: true });
  for (const type of ["touchend", "touchcancel"]) {
    plot.over.addEventListener(type, () => {
      if (pinch) remember();
      pinch = null;
    });
  }
}

function listenToMouse(plot) {
  plot.hooks.setSelect.push(() => {
    const { left, width } = plot.select;
    const [min, max] = [left, left + width].map((place) => plot.posToVal(place, "x"));
    for (const other of timed) other.setSelect({ width: 0 }, false);
    if (width < 4) return;
    zoom(min, max);
    remember();
  });
  plot.over.addEventListener("dblclick", () => press("0"));
}

plots.forEach((plot, n) => listenToKeys(plot, boxes[n]));
plots.forEach(listenToTouches);
timed.forEach(listenToMouse);
for (const controls of document.querySelectorAll(".controls")) {
  controls.hidden = timed.length === 0;
  controls.addEventListener("click", ({ target }) => target.dataset.key && press(target.dataset.key, timed[0]));
}
document.body.append(announcer);
addEventListener("hashchange", restore);
addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((details) => (details.open = true)));
for (const plot of timed) plot.show(view);
restore();
