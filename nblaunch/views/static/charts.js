// Draws the charts that charts.py describes, with uPlot. Titles and labels arrive as escaped HTML.

const CHART_TOOLS = `
  <label>Smoothing <input type="range" min="0" max="0.98" step="0.02" value="0"></label>
  <label><input type="checkbox"> Log scale</label>`;

class Charts {
  constructor(element) {
    this.element = element;
    this.plots = [];
    this.tools = Object.assign(document.createElement("span"), { className: "nbl-tools" });
    this.tools.innerHTML = CHART_TOOLS;
    this.tools.oninput = () => this.show(this.charts);
    this.resizes = new ResizeObserver(() => this.plots.forEach((plot) => plot.fit()));
    this.resizes.observe(element);
    this.themes = new MutationObserver(() => this.plots.forEach((plot) => plot.redraw()));
    this.themes.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  }

  show(charts) {
    this.charts = charts;
    const [smoothing, log] = this.tools.querySelectorAll("input");
    for (const plot of this.plots.splice(charts.length)) plot.remove();
    while (this.plots.length < charts.length) this.plots.push(new Plot(this.element));
    charts.forEach((chart, index) => {
      this.plots[index].show(chart, chart.noisy ? +smoothing.value : 0, log.checked);
    });
    const caption = this.plots[0]?.caption;
    if (!charts.some((chart) => chart.noisy)) this.tools.remove();
    else if (this.tools.parentNode !== caption) caption.append(this.tools);
  }

  remove() {
    this.show([]);
    this.resizes.disconnect();
    this.themes.disconnect();
  }
}

class Plot {
  constructor(parent) {
    this.element = add(parent, "div", "nbl-chart");
    this.caption = add(this.element, "div", "nbl-caption");
    this.title = add(this.caption, "b", "");
    this.latest = add(this.caption, "span", "");
    this.area = add(this.element, "div", "nbl-plot");
    this.area.setAttribute("role", "img");
  }

  show(chart, smoothing, log) {
    this.chart = chart;
    this.title.innerHTML = chart.title;
    this.latest.textContent = chart.latest;
    const raw = chart.curves.map(({ steps, values }) => [
      floats(steps),
      floats(values).map((y) => (Math.abs(y) < 1e300 && (!log || y > 0) ? y : null)),
    ]);
    const smooth = raw.map(([steps, values]) => [steps, smoothed(values, smoothing)]);
    // A lone curve keeps its raw values behind the smoothed ones.
    const behind = smoothing && raw.length === 1 ? raw : [];
    const data = uPlot.join([...behind, ...smooth]);
    const looks = chart.curves.map(({ colour, bold }) => [colour, bold]);
    const shape = JSON.stringify([chart.title, log, behind.length, looks]);
    if (shape !== this.shape) {
      this.shape = shape;
      this.zoomed = false;
      this.uplot?.destroy();
      this.uplot = new uPlot(this.options(log, behind.length), data, this.area);
      this.tip = add(this.uplot.over, "div", "nbl-tip");
      this.uplot.over.addEventListener("dblclick", () => (this.zoomed = false));
    } else {
      this.uplot.setData(data, !this.zoomed);
      if (this.zoomed) this.uplot.redraw();
    }
    const label = `Chart of ${this.title.textContent}, ${data[0].length} points`;
    this.area.setAttribute("aria-label", label);
    this.fit();
  }

  options(log, behind) {
    const theme = (name) => () => getComputedStyle(this.element).getPropertyValue(name);
    const axis = { font: chartFont(1), stroke: theme("--nbl-muted"), ticks: { show: false }, gap: 4 };
    const labels = (write) => (_, ticks) => ticks.map((tick) => (tick == null ? "" : write(tick)));
    const line = (stroke, width) => ({
      stroke,
      width,
      points: { show: (_, index) => this.count(index) < 12, size: 5, fill: stroke, width: 0 },
    });
    const { curves } = this.chart;
    return {
      ...this.size(),
      padding: [8, 16, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { size: 7 } },
      scales: {
        x: { time: false, range: (_, low, high) => (low < high ? [low, high] : [low - 1, low + 1]) },
        y: log ? { distr: 3 } : {},
      },
      series: [
        {},
        ...(behind ? [line(`${curves[0].colour}40`, 1)] : []),
        ...curves.map(({ colour, bold }) => line(colour, bold ? 2.5 : 1.5)),
      ],
      axes: [
        { ...axis, size: 22, space: 60, incrs: WHOLE_STEPS, grid: { show: false },
          values: labels(writeStep) },
        { ...axis, size: 52, space: 24, grid: { stroke: "#8883", width: 1 },
          values: labels(writeNumber) },
      ],
      hooks: {
        draw: [(plot) => drawMarks(plot, this.chart.marks, theme("--nbl-muted")())],
        setCursor: [(plot) => this.hover(plot, behind)],
        setSelect: [(plot) => (this.zoomed ||= plot.select.width > 0)],
      },
    };
  }

  count(index) {
    return this.uplot?.data[index].filter((value) => value != null).length ?? 0;
  }

  hover(plot, behind) {
    const { idx, left } = plot.cursor;
    if (!this.tip) return;
    if (idx == null) return this.tip.replaceChildren();
    const rows = this.chart.curves.map(({ label, colour }, index) => {
      const value = valueNear(plot.data[index + 1], idx);
      const smooth = behind && plot.data[2][idx];
      if (value === undefined) return "";
      const key = label && `<i class="nbl-swatch" style="background: ${colour}"></i>${label} `;
      const more = smooth ? ` <span class="nbl-muted">smoothed ${writeNumber(smooth)}</span>` : "";
      return `<div>${key}<b>${value === null ? "–" : writeNumber(value)}</b>${more}</div>`;
    });
    const step = `<div class="nbl-muted">step ${writeStep(plot.data[0][idx])}</div>`;
    this.tip.innerHTML = step + rows.join("");
    const flipped = left > plot.over.clientWidth / 2;
    this.tip.style.left = `${flipped ? left - this.tip.offsetWidth - 10 : left + 10}px`;
  }

  size() {
    return { width: this.area.clientWidth || 300, height: this.area.clientHeight || 120 };
  }

  fit() {
    const size = this.size();
    if (size.width !== this.uplot.width || size.height !== this.uplot.height) {
      this.uplot.setSize(size);
    }
  }

  redraw() {
    this.uplot.redraw(false);
  }

  remove() {
    this.uplot.destroy();
    this.element.remove();
  }
}

const WHOLE_STEPS = Array.from({ length: 48 }, (_, i) => [1, 2, 5][i % 3] * 10 ** Math.floor(i / 3));

function chartFont(scale) {
  const family = getComputedStyle(document.body).getPropertyValue("--jp-ui-font-family");
  return `${11 * scale}px ${family || "sans-serif"}`;
}

function floats(view) {
  const count = view.byteLength / 8;
  return Array.from({ length: count }, (_, index) => view.getFloat64(8 * index, true));
}

// An exponential moving average, corrected for its start at zero, as TensorBoard's is.
function smoothed(values, weight) {
  let sum = 0;
  let mass = 0;
  return values.map((value) => {
    if (value === null) return null;
    sum = sum * weight + value;
    mass = mass * weight + 1;
    return sum / mass;
  });
}

// Curves with different steps have holes where another has a point. Past its end a curve has none.
function valueNear(values, index) {
  if (values.findLastIndex((value) => value !== undefined) < index) return undefined;
  return values.findLast((value, at) => at <= index && value !== undefined);
}

function drawMarks(plot, marks, colour) {
  const { ctx, bbox } = plot;
  const ratio = devicePixelRatio;
  const text = document.createElement("span");
  let free = bbox.left; // labels that would overlap are left out
  ctx.save();
  ctx.font = chartFont(ratio);
  Object.assign(ctx, { strokeStyle: colour, fillStyle: colour, lineWidth: ratio });
  Object.assign(ctx, { textAlign: "left", textBaseline: "top" });
  ctx.setLineDash([3 * ratio, 4 * ratio]);
  for (const { step, label } of marks.toSorted((a, b) => a.step - b.step)) {
    if (step < plot.scales.x.min || step > plot.scales.x.max) continue;
    const x = Math.round(plot.valToPos(step, "x", true)) + 0.5;
    ctx.stroke(new Path2D(`M${x},${bbox.top}v${bbox.height}`));
    text.innerHTML = label;
    const width = ctx.measureText(text.textContent).width + 8 * ratio;
    const start = x + width > bbox.left + bbox.width ? x - width : x;
    if (start < free) continue;
    ctx.fillText(text.textContent, start + 4 * ratio, bbox.top);
    free = start + width;
  }
  ctx.restore();
}

function writeStep(step) {
  return step.toLocaleString("en-US");
}

// As units.number writes it.
function writeNumber(value) {
  const size = Math.abs(value);
  if (size >= 1000 && size < 1e7) return writeStep(Math.round(value));
  if (size === 0 || (size >= 0.01 && size < 1000)) return String(+value.toPrecision(4));
  return (+value.toPrecision(3)).toExponential().replace("+", "");
}
