// Works around faults of browsers where wgpu does not. This changes WebGPU's classes in the engine's own worker alone.

/** Browsers make a shorter interval this long. */
const POLL_MS = 4;

export function workAroundQuirks() {
  if (!navigator.gpu) return;
  const { requestDevice } = GPUAdapter.prototype;
  GPUAdapter.prototype.requestDevice = async function (descriptor) {
    // wgpu asks for every limit that it knows, and Firefox before 151 refuses a request with one that it does not.
    const known = Object.entries(descriptor?.requiredLimits ?? {}).filter(([name]) => name in this.limits);
    const device = await requestDevice.call(this, { ...descriptor, requiredLimits: Object.fromEntries(known) });
    if (navigator.userAgent.includes("Firefox/")) pollWhileWaiting(device);
    return device;
  };
}

/**
 * Firefox looks for finished work every 100 ms, and whenever something is submitted (Mozilla's bug 1870699). So this
 * submits nothing, again and again, for as long as a fence or a read-back is awaited.
 * @param {GPUDevice} device
 */
function pollWhileWaiting(device) {
  const { queue } = device;
  let waiting = 0;
  /** @type {ReturnType<typeof setInterval> | undefined} */
  let timer;
  const polled = (/** @type {Promise<undefined>} */ promise) => {
    if (waiting++ === 0) timer = setInterval(() => queue.submit([]), POLL_MS);
    return promise.finally(() => --waiting === 0 && clearInterval(timer));
  };
  queue.onSubmittedWorkDone = () => polled(GPUQueue.prototype.onSubmittedWorkDone.call(queue));
  device.createBuffer = (descriptor) => {
    const buffer = GPUDevice.prototype.createBuffer.call(device, descriptor);
    buffer.mapAsync = (...range) => polled(GPUBuffer.prototype.mapAsync.apply(buffer, range));
    return buffer;
  };
}
