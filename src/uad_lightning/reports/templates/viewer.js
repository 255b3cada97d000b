// Draws the volumes that patient.py packs. Voxels are [z, y, x], towards superior, anterior and right.
// A 2D picture is one axial slice, which the radiological convention shows upright.
"use strict";

const [Z, Y, X] = [0, 1, 2];
const FIELD_MARGIN = 1.16; // leaves room for the marks of the sides
const WHEEL_PIXELS_PER_SLICE = 30;
const KEY_STEPS = { ArrowUp: 1, ArrowRight: 1, ArrowDown: -1, ArrowLeft: -1, PageUp: 10, PageDown: -10 };

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const brief = (value, digits = 3) => String(Number(value.toPrecision(digits)));
const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);

const data = JSON.parse(byId("volumes").textContent);
const { shape, corner, voxelSize } = data;
const strides = [shape[Y] * shape[X], shape[X], 1];
const fieldMm = (data.picture ? 1 : FIELD_MARGIN) * Math.max(...shape.map((side, axis) => side * voxelSize[axis]));
const controls = byId("controls").elements;
const sections = [...document.querySelectorAll(".finding")];
const cursor = shape.map((side) => side >> 1);

const detector = () => data.detectors[controls.detector.value];
const offsetOf = (voxel) => voxel.reduce((sum, index, axis) => sum + index * strides[axis], 0);
const peakOf = (cluster) => cluster.peak.map((index, axis) => clamp(index - corner[axis], 0, shape[axis] - 1));

/** A volume, in integers as wide as its length implies. */
async function unpack(text) {
  const characters = atob(text);
  const packed = new Uint8Array(characters.length);
  for (let i = 0; i < packed.length; i++) packed[i] = characters.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = await new Response(stream).arrayBuffer();
  const Integers = { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array }[bytes.byteLength / (shape[Z] * strides[Z])];
  return new Integers(bytes);
}

// Colours

function lowestShown() {
  const [start, stop] = detector().bar;
  return start + ((stop - start) * controls.lowest.value) / controls.lowest.max;
}

/** RGBA, from dark red to yellow along the scale. Outside clusters, weak scores fade so that they hide no anatomy. */
function heat(score, fade) {
  const [low, high] = detector().scale;
  const level = clamp((score - low) / (high - low), 0, 1);
  const alpha = score > lowestShown() ? (fade ? Math.sqrt(level) : 1) : 0;
  return [Math.min(255, 170 + 255 * level), Math.max(0, 300 * level - 60), 0, 255 * alpha];
}

/** A pixel for each byte of a volume. Byte 0, outside the brain, is transparent. */
function palette(rgbaOf) {
  const channels = new Uint8ClampedArray(4 * 256);
  for (let byte = 1; byte < 256; byte++) channels.set(rgbaOf(byte), 4 * byte);
  return new Uint32Array(channels.buffer);
}

function palettes() {
  const { white } = data.channels[controls.channel.value];
  const { edges } = detector();
  const centre = 0.5 - controls.brightness.value;
  const gain = 2 ** controls.contrast.value;
  const grey = (byte) => 255 * (0.5 + (byte / white - centre) * gain);
  return {
    greys: palette((byte) => [grey(byte), grey(byte), grey(byte), 255]),
    solid: palette((byte) => heat(edges[byte], false)),
    faded: palette((byte) => heat(edges[byte], true)),
  };
}

// Planes

/** Slices along the axis `through`. The axis `up` grows up the screen, and `across` to its right unless mirrored. */
class Plane {
  constructor(id, through, up, across) {
    Object.assign(this, { through, up, across, columns: shape[across], rows: shape[up], figure: byId(id) });
    this.canvas = this.figure.querySelector("canvas");
    this.slider = this.figure.querySelector("input");
    this.slider.max = shape[through] - 1;
    this.layer = Object.assign(document.createElement("canvas"), { width: this.columns, height: this.rows });
    this.wheeled = 0;
    this.listen();
  }

  /** The sagittal plane always faces left. */
  get mirrored() {
    return this.across === Y || controls.convention.value === "radiological";
  }

  /** From voxel units to a square of `side` pixels. All planes have the same pixels per millimetre. */
  placement(side) {
    const pixels = (axis) => (side * voxelSize[axis]) / fieldMm;
    return new DOMMatrix()
      .translate(side / 2, side / 2)
      .scale(pixels(this.across) * (this.mirrored ? -1 : 1), -pixels(this.up))
      .translate(-this.columns / 2, -this.rows / 2);
  }

  listen() {
    const { canvas, slider } = this;
    slider.addEventListener("input", () => this.step(slider.value - cursor[this.through]));
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    canvas.addEventListener("keydown", (event) => {
      if (!(event.key in KEY_STEPS) || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      this.step(KEY_STEPS[event.key]);
    });
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      this.point(event);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (canvas.hasPointerCapture(event.pointerId)) this.point(event);
    });
  }

  /** A mouse's notch is one slice, and a touchpad's small moves add up to one. */
  wheel(event) {
    if (event.ctrlKey || data.picture) return;
    event.preventDefault();
    this.wheeled += event.deltaY * (event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : WHEEL_PIXELS_PER_SLICE);
    if (Math.abs(this.wheeled) < WHEEL_PIXELS_PER_SLICE) return;
    this.step(-Math.sign(this.wheeled));
    this.wheeled = 0;
  }

  step(slices) {
    cursor[this.through] = clamp(cursor[this.through] + slices, 0, shape[this.through] - 1);
    draw();
  }

  point(event) {
    const box = this.canvas.getBoundingClientRect();
    const pixel = { x: event.clientX - box.left, y: event.clientY - box.top };
    const { x, y } = this.placement(box.width).inverse().transformPoint(pixel);
    cursor[this.across] = clamp(Math.floor(x), 0, this.columns - 1);
    cursor[this.up] = clamp(Math.floor(y), 0, this.rows - 1);
    draw();
  }

  /** The current slice of a volume, row by row. */
  slice(volume) {
    const values = new volume.constructor(this.rows * this.columns);
    const step = strides[this.across];
    for (let row = 0, i = 0; row < this.rows; row++) {
      const start = cursor[this.through] * strides[this.through] + row * strides[this.up];
      for (let column = 0; column < this.columns; column++) values[i++] = volume[start + column * step];
    }
    return values;
  }

  draw({ greys, solid, faded }) {
    const { canvas } = this;
    const side = Math.max(1, Math.round(canvas.clientWidth * devicePixelRatio));
    canvas.width = canvas.height = side; // also resets the context
    const context = canvas.getContext("2d");
    context.fillRect(0, 0, side, side);

    const labels = this.slice(detector().labels);
    this.paint(context, this.imagePixels(greys), 1, true);
    if (controls.overlay.value !== "off") {
      const scores = this.slice(detector().scores);
      const whole = controls.overlay.value === "map";
      const pixelAt = (i) => (labels[i] ? solid[scores[i]] : whole ? faded[scores[i]] : 0);
      this.paint(context, pixelAt, controls.opacity.value, false);
    }
    if (controls.outlines.checked) this.stroke(context, this.outline(labels), themeColour("--cluster"));
    if (data.lesion && controls.lesion.checked) {
      this.stroke(context, this.outline(this.slice(data.lesion)), themeColour("--lesion"));
    }
    if (controls.crosshair.checked) this.stroke(context, this.crosshair(), "rgb(255 255 255 / 55%)");
    if (!data.picture) this.annotate();
  }

  /** The pixel at each index of the slice: the chosen channel's grey, or one byte from each of a picture's colours. */
  imagePixels(greys) {
    const shown = data.picture ? data.channels : [data.channels[controls.channel.value]];
    const [first, green, blue] = shown.map((channel) => this.slice(channel.voxels));
    if (!green) return (i) => greys[first[i]];
    return (i) => (greys[first[i]] & 0xff) | (greys[green[i]] & 0xff00) | (greys[blue[i]] & 0xffff0000);
  }

  paint(context, pixelAt, opacity, smooth) {
    const picture = new ImageData(this.columns, this.rows);
    const pixels = new Uint32Array(picture.data.buffer);
    for (let i = 0; i < pixels.length; i++) pixels[i] = pixelAt(i);
    this.layer.getContext("2d").putImageData(picture, 0, 0);
    context.save();
    context.setTransform(this.placement(this.canvas.width));
    Object.assign(context, { globalAlpha: opacity, imageSmoothingEnabled: smooth });
    context.drawImage(this.layer, 0, 0);
    context.restore();
  }

  stroke(context, pathInVoxels, colour) {
    const path = new Path2D();
    path.addPath(pathInVoxels, this.placement(this.canvas.width));
    Object.assign(context, { strokeStyle: colour, lineWidth: 1.1 * devicePixelRatio });
    context.stroke(path);
  }

  /** The edges between voxels of different labels. */
  outline(labels) {
    const { rows, columns } = this;
    const at = (row, column) =>
      row < 0 || column < 0 || row === rows || column === columns ? 0 : labels[row * columns + column];
    const path = new Path2D();
    for (let row = 0; row <= rows; row++) {
      for (let column = 0; column <= columns; column++) {
        if (at(row, column) !== at(row - 1, column)) addLine(path, column, row, column + 1, row);
        if (at(row, column) !== at(row, column - 1)) addLine(path, column, row, column, row + 1);
      }
    }
    return path;
  }

  /** Four arms, with a gap that leaves the place itself in view. */
  crosshair() {
    const [x, y] = [cursor[this.across] + 0.5, cursor[this.up] + 0.5];
    const [gapX, gapY] = [this.across, this.up].map((axis) => fieldMm / 30 / voxelSize[axis]);
    const path = new Path2D();
    if (x > gapX) addLine(path, 0, y, x - gapX, y);
    if (y > gapY) addLine(path, x, 0, x, y - gapY);
    if (x + gapX < this.columns) addLine(path, x + gapX, y, this.columns, y);
    if (y + gapY < this.rows) addLine(path, x, y + gapY, x, this.rows);
    return path;
  }

  annotate() {
    const ends = ["IS", "PA", "LR"];
    const [left, right] = this.mirrored ? [...ends[this.across]].reverse() : ends[this.across];
    const [bottom, top] = ends[this.up];
    for (const [side, letter] of Object.entries({ left, right, top, bottom })) {
      this.figure.querySelector(`.mark.${side}`).textContent = letter;
    }
    this.slider.value = cursor[this.through];
    this.figure.querySelector("output").textContent = `${cursor[this.through] + 1}/${shape[this.through]}`;
  }
}

function addLine(path, fromX, fromY, toX, toY) {
  path.moveTo(fromX, fromY);
  path.lineTo(toX, toY);
}

// The legend and the table

function drawColourBar() {
  const { bar, scale, threshold } = detector();
  const [start, stop] = [bar[0], bar[1] + 0.05 * (bar[1] - bar[0])];
  const canvas = byId("colours");
  const picture = new ImageData(canvas.width, 1);
  for (let i = 0; i < canvas.width; i++) {
    picture.data.set(heat(start + ((stop - start) * (i + 0.5)) / canvas.width, false), 4 * i);
  }
  canvas.getContext("2d").putImageData(picture, 0, 0);
  const mark = (id, score, prefix) => {
    byId(id).hidden = score === null;
    if (score === null) return;
    byId(id).textContent = prefix + brief(score);
    byId(id).style.setProperty("--at", `${(100 * (score - start)) / (stop - start)}%`);
  };
  mark("scale-low", scale[0], "");
  mark("scale-high", scale[1], "");
  mark("threshold", threshold, "Threshold ");
  byId("lowest-score").textContent = brief(lowestShown());
}

/** Exact at a cluster's peak. Elsewhere the page holds only a byte, so it gives no more digits than that has. */
function scoreText(cluster) {
  const offset = offsetOf(cursor);
  if (cluster && offsetOf(peakOf(cluster)) === offset) return `Score ${brief(cluster.score, 4)}`;
  const { scores, edges } = detector();
  const byte = scores[offset];
  if (!byte) return "No score here";
  const unit = 10 ** Math.round(Math.log10(edges[byte] - edges[byte - 1]));
  return `Score ≈ ${brief(Math.round((edges[byte - 1] + edges[byte]) / 2 / unit) * unit, 8)}`;
}

function describeCursor() {
  const world = data.affine.map((row) => cursor.reduce((mm, index, i) => mm + row[i] * (index + corner[i]), row[3]));
  const coordinates = world.map((mm, axis) => `${"xyz"[axis]} ${mm.toFixed(1).replace(/^-0\.0$/, "0.0")}`);
  const [column, row] = world.map((mm) => Math.abs(Math.round(mm)));
  byId("position").textContent = data.picture ? `Column ${column}, row ${row}` : `${coordinates.join(", ")} mm`;
  const { labels, clusters } = detector();
  const rank = labels[offsetOf(cursor)];
  const index = clusters.findIndex((cluster) => cluster.rank === rank);
  byId("score").textContent = scoreText(clusters[index]) + (rank ? `, in cluster ${rank}` : "");
  document.querySelector("tr[aria-current]")?.removeAttribute("aria-current");
  sections[controls.detector.value].querySelector("tbody")?.rows[index]?.setAttribute("aria-current", "true");
}

function jumpTo(cluster) {
  if (cluster) cursor.splice(0, 3, ...peakOf(cluster));
  draw();
}

function listenToTable(body, clusters) {
  body.addEventListener("click", (event) => {
    const row = event.target.closest("tr");
    if (!row) return;
    jumpTo(clusters[row.sectionRowIndex]);
    row.querySelector("button").focus();
    byId("viewer").scrollIntoView({ block: "nearest" });
  });
  body.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    body.rows[event.target.closest("tr").sectionRowIndex + step]?.click();
  });
}

// The page

const planes = [];

function draw() {
  const colours = palettes();
  for (const plane of planes) plane.draw(colours);
  sections.forEach((section, index) => (section.hidden = index !== controls.detector.selectedIndex));
  byId("convention-name").textContent = `${controls.convention.selectedOptions[0].text} convention`;
  drawColourBar();
  describeCursor();
}

async function start() {
  const replace = async (holder, key) => (holder[key] &&= await unpack(holder[key]));
  await Promise.all([
    replace(data, "lesion"),
    ...data.channels.map((channel) => replace(channel, "voxels")),
    ...data.detectors.flatMap((one) => [replace(one, "scores"), replace(one, "labels")]),
  ]);
  planes.push(new Plane("axial", Z, Y, X));
  if (!data.picture) planes.push(new Plane("coronal", Y, Z, X), new Plane("sagittal", X, Z, Y));
  sections.forEach((section, index) => {
    const body = section.querySelector("tbody");
    if (body) listenToTable(body, data.detectors[index].clusters);
  });
  byId("controls").addEventListener("input", draw);
  byId("restore").addEventListener("click", () => {
    byId("controls").reset();
    draw();
  });
  addEventListener("resize", draw);
  jumpTo(detector().clusters[0]);
  byId("status").hidden = true;
  byId("viewer").setAttribute("aria-busy", "false");
}

start().catch((error) => {
  byId("status").textContent = `The images cannot be shown (${error.message}). Try a current browser, or a fresh copy.`;
  throw error;
});
