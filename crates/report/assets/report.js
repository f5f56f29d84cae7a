// Draws the charts. All share one cursor and zoom together. Names from telemetry are only ever
// given to uPlot as labels, which it sets as text.
(() => {
  "use strict";
  const data = JSON.parse(document.getElementById("chart-data").textContent);
  const boxes = [...document.querySelectorAll(".chart")];
  const times = Array.from({ length: data.buckets }, (_, n) => data.start + (n + 0.5) * data.step);
  const dashes = [[], [6, 3], [2, 2], [9, 3, 2, 3]];
  const colour = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(name);
  const plots = [];

  const clock = (options) => {
    const format = new Intl.DateTimeFormat("sv-SE", { timeZone: data.zone, ...options });
    return (seconds) => format.format(seconds * 1000);
  };
  const day = clock({ dateStyle: "short" });
  const minute = clock({ timeStyle: "short" });
  const second = clock({ timeStyle: "medium" });
  const isDaily = data.step >= 86400;
  const isLong = data.step * data.buckets > 90000;
  // Where the charts span several days, a time of day says which at midnight.
  const dayOrMinute = (time) => (isLong && minute(time) === "00:00" ? day(time) : minute(time));
  const ticks = (_plot, values, _axis, _space, step) => values.map(step >= 86400 ? day : step >= 60 ? dayOrMinute : second);

  function figure(value, unit) {
    if (value == null) return "–";
    unit = unit.trim();
    const short = (number) => Number(number.toPrecision(number >= 1000 ? 4 : 3)).toLocaleString("en");
    if (unit === "ms" && value >= 1000) return `${short(value / 1000)} s`;
    return short(value) + (unit === "" || unit === "%" ? unit : ` ${unit}`);
  }

  function inPlot(plot, draw) {
    const { ctx, bbox } = plot;
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
    ctx.clip();
    ctx.font = `600 ${12 * devicePixelRatio}px system-ui, sans-serif`;
    draw(ctx, bbox);
    ctx.restore();
  }

  const drawIncidents = (plot) => inPlot(plot, (ctx, box) => {
    let labelled = -Infinity;
    [ctx.textAlign, ctx.textBaseline] = ["left", "top"];
    for (const [number, start, end] of data.incidents) {
      const [left, right] = [start, end].map((time) => plot.valToPos(time, "x", true));
      ctx.fillStyle = colour("--band")();
      ctx.fillRect(left, box.top, Math.max(right - left, 2), box.height);
      ctx.fillStyle = colour("--bad")();
      const at = Math.max(left + 3, labelled);
      ctx.fillText(number, at, box.top + 3);
      labelled = at + ctx.measureText(`${number} `).width;
    }
  });

  const drawBudget = (budget) => (plot) => budget && inPlot(plot, (ctx, box) => {
    const y = plot.valToPos(budget, "y", true);
    ctx.strokeStyle = ctx.fillStyle = colour("--bad")();
    ctx.lineWidth = devicePixelRatio;
    ctx.setLineDash([5 * devicePixelRatio, 4 * devicePixelRatio]);
    ctx.beginPath();
    ctx.moveTo(box.left, y);
    ctx.lineTo(box.left + box.width, y);
    ctx.stroke();
    [ctx.textAlign, ctx.textBaseline] = ["right", "bottom"];
    ctx.fillText(`budget ${figure(budget, "ms")}`, box.left + box.width - 4, y - 2);
  });

  function zoomTogether(source, scale) {
    if (scale !== "x") return;
    const { min, max } = source.scales.x;
    for (const plot of plots.filter((plot) => plot.scales.x.time)) {
      if (plot.scales.x.min !== min || plot.scales.x.max !== max) plot.setScale("x", { min, max });
    }
  }

  function range(chart) {
    if (chart.unit === "%") return [0, 105];
    if (chart.unit === "°C") return (_plot, min, max) => [Math.min(min ?? 30, 30), Math.max(max ?? 95, 95)];
    return (_plot, _min, max) => [0, 1.15 * Math.max(max ?? 0, chart.budget_ms ?? 0) || 1];
  }

  function options(chart, box) {
    const axis = { stroke: colour("--quiet"), grid: { stroke: colour("--rule"), width: 1 }, ticks: { show: false } };
    const line = ([label], n) => ({
      label,
      stroke: colour(`--line-${n % 8}`),
      dash: dashes[n % dashes.length],
      width: 1.5,
      show: label !== chart.hidden,
      value: (_plot, value) => figure(value, chart.unit),
      // A value between two gaps has no line, so it gets a dot.
      points: {
        show: false,
        size: 4,
        fill: colour(`--line-${n % 8}`),
        filter: (plot, series) => plot.data[series].flatMap((value, at, all) =>
          value != null && all[at - 1] == null && all[at + 1] == null ? [at] : []),
      },
    });
    return {
      width: box.clientWidth,
      height: chart.budget_ms ? 210 : 140,
      padding: [null, 36, null, null],
      tzDate: (seconds) => uPlot.tzDate(new Date(seconds * 1000), data.zone),
      cursor: { sync: { key: "time", setSeries: false }, y: false },
      legend: { markers: { dash: (_plot, n) => ["solid", "dashed", "dotted", "dashed"][(n - 1) % 4] } },
      scales: { y: { range: range(chart) } },
      axes: [
        { ...axis, size: 28, space: 90, values: ticks, ...(isDaily && { incrs: [1, 2, 7, 14, 28, 91].map((days) => days * 86400) }) },
        { ...axis, size: 74, values: (_plot, values) => values.map((value) => figure(value, chart.unit)) },
      ],
      series: [{ label: "time", value: (_plot, time) => (time == null ? "–" : isDaily ? day(time) : `${day(time)} ${second(time)}`) }, ...chart.series.map(line)],
      hooks: { drawAxes: [drawIncidents], draw: [drawBudget(chart.budget_ms)], setScale: [zoomTogether] },
    };
  }

  function overTime(chart, box) {
    const fill = chart.shape === "counts" ? 0 : null;
    const lines = chart.series.map(([, values]) => times.map((_, at) => values[at] ?? fill));
    return new uPlot(options(chart, box), [times, ...lines], box);
  }

  function scatter(chart, box) {
    const [[xLabel, xs], [, ys]] = chart.series;
    const observed = xs.map((x, at) => [x, ys[at], null]).filter(([x, y]) => x != null && y != null);
    const predicted = (chart.curve ?? []).map(([x, y]) => [x, null, y]);
    const points = [...observed, ...predicted].sort((a, b) => a[0] - b[0]);
    const all = options({ ...chart, series: [chart.series[1], ["predicted, at a steady load"]] }, box);
    Object.assign(all.series[2], { spanGaps: true, width: 2, points: { show: false }, show: predicted.length > 0 });
    all.scales.x = { time: false, range: (_plot, _min, max) => [0, 1.05 * max || 1] };
    all.axes[0].values = (_plot, values) => values.map((value) => figure(value, ""));
    all.series[0] = { label: xLabel, value: (_plot, value) => figure(value, "") };
    Object.assign(all.series[1], { paths: () => null, points: { show: true, size: 5, fill: colour("--line-0") } });
    Object.assign(all, { cursor: { y: false, drag: { x: false } }, hooks: { draw: all.hooks.draw } });
    return new uPlot(all, [0, 1, 2].map((at) => points.map((point) => point[at])), box);
  }

  data.charts.forEach((chart, n) => plots.push((chart.shape === "scatter" ? scatter : overTime)(chart, boxes[n])));

  const refit = () => plots.forEach((plot, n) => plot.setSize({ width: boxes[n].clientWidth, height: plot.height }));
  addEventListener("resize", refit);
  for (const media of ["print", "(prefers-color-scheme: dark)"]) matchMedia(media).addEventListener("change", refit);
})();
