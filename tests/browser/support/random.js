/**
 * Seeded, so that a failure comes again.
 * @param {number} seed
 * @returns {(bound: number) => number} gives whole numbers below `bound`
 */
export function randomNumbers(seed) {
  return (bound) => {
    seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0;
    return Math.floor((seed / 2 ** 32) * bound);
  };
}
