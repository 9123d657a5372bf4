// Defaults that all Plotly charts share.

// Plotly interprets HTML tags in labels.
const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const createAxis = (options) => ({ gridcolor: getColor("border"), zeroline: false, automargin: true, ...options });

// Plotly zooms on a swipe and cancels the scroll. Without touch events, it still receives a tap as a click.
function stopTouchPropagation(event) {
  event.stopPropagation();
}

function drawChart(node, traces, { xaxis, yaxis, ...layout }) {
  node.addEventListener("touchstart", stopTouchPropagation, { capture: true, passive: true });
  return Plotly.react(
    node,
    traces,
    {
      font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: getColor("muted") },
      margin: { l: 40, r: 10, t: 28, b: 36 },
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      hoverlabel: { bgcolor: "white", bordercolor: getColor("border-strong"), font: { color: getColor("text") } },
      xaxis: createAxis(xaxis),
      yaxis: createAxis(yaxis),
      ...layout,
    },
    { displayModeBar: false, responsive: true, showTips: false },
  );
}

// Draw `traces` in the plot of `figure`, or hide `figure` if there are none.
function renderFigure(figure, traces, layout) {
  figure.hidden = !traces.length;
  if (figure.hidden) return;
  // Defer drawing: Plotly measures the container, whose width depends on which sibling figures are hidden.
  queueMicrotask(() => {
    const plot = figure.querySelector(".plot");
    if (!figure.hidden) drawChart(plot, traces, { width: plot.clientWidth, ...layout });
  });
}
