// Example val images, with the selected model's detections next to the baseline's.

const getClassColor = (classIndex) => `hsl(${(45 + 137.5 * classIndex) % 360} 95% 55%)`;
// A `Detection` is serialized as a JSON array.
const parseDetection = ([classIndex, score, outline, keypoints]) => ({ classIndex, score, outline, keypoints });
const formatDetection = ({ classIndex, score }) => `${sweep.classNames[classIndex]} ${score.toFixed(2)}`;

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function createDetectionShape(detection) {
  const keypointPath = detection.keypoints.split(" ").filter(Boolean).map((point) => `M${point}h0`).join("");
  return createSvgElement(
    "g",
    { class: "detection", style: `--class-color: ${getClassColor(detection.classIndex)}` },
    createSvgElement("polygon", { points: detection.outline }),
    createSvgElement("path", { class: "keypoints", d: keypointPath }),
    createSvgElement("title", {}, formatDetection(detection)),
  );
}

function createAnnotatedImage(example, row, detections) {
  const labels = example.labels.map(parseDetection);
  const isClassification = labels.length > 0 && !labels[0].outline;
  const caption = isClassification
    ? `${formatDetection(detections[0])}, labeled ${sweep.classNames[labels[0].classIndex]}`
    : `${detections.length} detected, ${labels.length} labeled`;
  const image = createElement("img", { src: `data:image/jpeg;base64,${example.jpeg}`, alt: example.name });
  const overlay = createSvgElement(
    "svg",
    { viewBox: "0 0 1000 1000", preserveAspectRatio: "none" },
    ...labels.map(({ outline }) => createSvgElement("polygon", { class: "label", points: outline })),
    ...detections.map(createDetectionShape),
  );
  const container = createElement("div", { className: "annotated-image", title: example.name }, image, overlay);
  return createElement("div", {}, container, `${row.label}: ${caption}`);
}

// Return one list of detections per example image. `row` is undefined for a missing baseline.
function getDetections(row) {
  return (sweep.details[row?.trial]?.detections ?? []).map((detections) => detections.map(parseDetection));
}

function renderExamples(selectedRow) {
  const rows = [...new Set([baseline, selectedRow])].filter((row) => getDetections(row).length);
  $("#examples").hidden = !sweep.examples.length || !rows.includes(selectedRow);
  const createPair = (example, index) =>
    createElement("div", { className: "pair" }, ...rows.map((row) => createAnnotatedImage(example, row, getDetections(row)[index])));
  $("#examples .pairs").replaceChildren(...sweep.examples.map(createPair));
  const outlinedDetections = rows.flatMap(getDetections).flat().filter(({ outline }) => outline);
  const legendItems = [...new Set(outlinedDetections.map(({ classIndex }) => classIndex))].map((classIndex) =>
    createElement("span", { style: `--class-color: ${getClassColor(classIndex)}` }, sweep.classNames[classIndex]),
  );
  $("#class-legend").replaceChildren(legendItems.length ? "Labels are dashed." : "", ...legendItems);
}
