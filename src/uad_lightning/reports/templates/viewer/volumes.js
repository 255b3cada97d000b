// The volumes that volumes.py packs. Voxels are [z, y, x], towards superior, anterior and right.
// A 2D picture is one axial slice, which the radiological convention shows upright.

const [Z, Y, X] = [0, 1, 2];
const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

const data = JSON.parse(byId("volumes").textContent);
const { shape, corner, voxelSize } = data;
const strides = [shape[Y] * shape[X], shape[X], 1];
const controls = byId("controls").elements;

const detector = () => data.detectors[controls.detector.value];
const offsetOf = (voxel) => voxel.reduce((sum, index, axis) => sum + index * strides[axis], 0);
const peakOf = (place) => place.peak.map((index, axis) => clamp(index - corner[axis], 0, shape[axis] - 1));

/** The rows of a detector's table: its clusters, or else its strongest place. */
const placesOf = ({ clusters, strongest }) => (strongest ? [strongest] : clusters);

/** As the scan's file counts it, from 1. */
function sliceNumber(axis, index) {
  const { count, reversed } = data.slices[axis];
  return `${reversed ? count - index - corner[axis] : index + corner[axis] + 1}/${count}`;
}

/** A volume, in integers as wide as its length implies. It comes as the steps from row to row, and voxel to voxel. */
async function unpack(text) {
  const characters = atob(text);
  const packed = new Uint8Array(characters.length);
  for (let i = 0; i < packed.length; i++) packed[i] = characters.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = await new Response(stream).arrayBuffer();
  const Integers = { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array }[bytes.byteLength / (shape[Z] * strides[Z])];
  const volume = new Integers(bytes);
  for (let i = 1; i < volume.length; i++) volume[i] += volume[i - 1];
  for (let i = shape[X]; i < volume.length; i++) volume[i] += volume[i - shape[X]];
  return volume;
}

function unpackAll() {
  const replace = async (holder, key) => (holder[key] &&= await unpack(holder[key]));
  return Promise.all([
    replace(data, "lesion"),
    ...data.channels.map((channel) => replace(channel, "voxels")),
    ...data.detectors.flatMap((one) => [replace(one, "scores"), replace(one, "labels")]),
  ]);
}

/** The highest score that a byte of the map stands for. */
function edgeOf(byte) {
  const [bytes, { knots }] = [data.knots, detector()];
  const end = bytes.findIndex((knot, index) => index && knot >= byte);
  return knots[end] - ((knots[end] - knots[end - 1]) * (bytes[end] - byte)) / (bytes[end] - bytes[end - 1]);
}
