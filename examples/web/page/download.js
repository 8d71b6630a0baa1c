// Fetching that can be stopped, and that gives up on a server that has gone quiet.

/** Longer than a slow connection goes between two packets. */
const PATIENCE_S = 30;

/**
 * Gives the response's `status`, and its `blob` if it is a success. `progress` is told the bytes
 * so far. It throws if the response does not come whole.
 */
export async function download(address, { signal, progress } = {}) {
  const stall = new AbortController();
  let timer;
  const wait = () => {
    clearTimeout(timer);
    timer = setTimeout(() => stall.abort(), 1000 * PATIENCE_S);
  };
  let received = 0;
  const transform = (chunk, stream) => {
    wait();
    received += chunk.length;
    progress?.(received);
    stream.enqueue(chunk);
  };
  try {
    wait();
    const either = signal ? AbortSignal.any([signal, stall.signal]) : stall.signal;
    const { ok, status, body } = await fetch(address, { signal: either });
    if (!ok) return { status };
    // The browser keeps a large blob on its disk.
    const blob = await new Response(body?.pipeThrough(new TransformStream({ transform }))).blob();
    return { status, blob };
  } catch (error) {
    if (stall.signal.aborted) throw new Error(`nothing came for ${PATIENCE_S} s`);
    throw received ? new Error(`it broke off after ${megabytes(received)}`) : error;
  } finally {
    clearTimeout(timer);
  }
}

export const megabytes = (bytes) => `${+(bytes / 1e6).toPrecision(3)} MB`;
