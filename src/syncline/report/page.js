// Shows each line's value at the step nearest the pointer.
for (const svg of document.querySelectorAll("figure svg")) {
  const readout = svg.parentNode.appendChild(document.createElement("output"));
  svg.onpointerleave = () => readout.replaceChildren();
  svg.onpointermove = (event) => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    readout.replaceChildren();
    for (const line of svg.querySelectorAll("polyline")) {
      const distances = Array.from(line.points, (point) => Math.abs(point.x - x));
      const nearest = distances.indexOf(Math.min(...distances));
      const [step, value] = line.dataset.readings.split(" ")[nearest].split(":");
      const row = readout.appendChild(document.createElement("div"));
      row.className = line.parentNode.classList[0];
      row.textContent = `step ${step}: ${value}`;
    }
  };
}
