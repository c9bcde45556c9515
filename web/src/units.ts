// Figures are written exactly as stepscope/contract/units.py writes them for the commands.

type Units = [suffix: string, size: number][];
const TIMES: Units = [
  ["s", 1e9],
  ["ms", 1e6],
  ["us", 1e3],
  ["ns", 1],
];
const SIZES: Units = [
  ["TiB", 2 ** 40],
  ["GiB", 2 ** 30],
  ["MiB", 2 ** 20],
  ["KiB", 2 ** 10],
  ["B", 1],
];
const POWERS: Units = [
  ["E", 1e18],
  ["P", 1e15],
  ["T", 1e12],
  ["G", 1e9],
  ["M", 1e6],
  ["k", 1e3],
  ["", 1],
];

const formats: Intl.NumberFormat[] = [];

/** Python rounds a float's exact value, and a tie to even. A number would be rounded from its shortest digits. */
export function count(value: number, decimals = 0): string {
  formats[decimals] ??= new Intl.NumberFormat("en-US", {
    minimumFractionDigits: decimals,
    maximumFractionDigits: decimals,
    roundingMode: "halfEven",
  });
  return formats[decimals].format(value.toFixed(60) as `${number}`);
}

const threeDigits = (value: number) => count(value, value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2);

/** A figure that would round to 1,000 takes the next decimal unit. */
function unitFor(value: number, units: Units): Units[number] {
  const margin = units === SIZES ? 1 : 0.9995;
  return units.find(([, size]) => Math.abs(value) >= size * margin || size === 1) ?? ["", 1];
}

function scaled(value: number, units: Units, noun = ""): string {
  if (value <= 0) return value ? `-${scaled(-value, units, noun)}` : "0";
  const [suffix, size] = unitFor(value, units);
  return `${size === 1 ? count(value).replace(",", "") : threeDigits(value / size)} ${suffix}${noun}`.trim();
}

export const counted = (value: number, noun: string) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const duration = (ns: number) => scaled(ns, TIMES);
export const size = (bytes: number) => scaled(bytes, SIZES);
export const amount = (value: number, noun = "") => scaled(value, POWERS, noun);
export const percent = (share: number) => (share > 0 && share < 0.005 ? "<1%" : `${count(100 * share)}%`);
export const signed = (value: number, format: (value: number) => string) => (value > 0 ? "+" : "") + format(value);
/** Every digit is kept, or neighbouring events would seem to start together. */
export const moment = (ns: number) => `${count(ns / 1e6, 6).replace(/0{1,3}$/, "")} ms`;

export const FORMATS = {
  ns: duration,
  bytes: size,
  traffic: (value: number) => amount(value),
  count: (value: number) => count(value),
  rate: threeDigits,
  flops: (value: number) => amount(value),
  "flops/s": (value: number) => amount(value),
  "bytes/s": (value: number) => amount(value),
  share: percent,
  ratio: (value: number) => `${count(value, 1)}×`,
  "+ns": (value: number) => signed(value, duration),
  "+bytes": (value: number) => signed(value, size),
};
export type NumberUnit = keyof typeof FORMATS;

/** An axis has one unit, which its title names. */
export const timeUnit = (largest: number) => unitFor(largest, TIMES);
export const sizeUnit = (largest: number) => unitFor(largest, SIZES);
export const sum = (values: number[]) => values.reduce((total, value) => total + value, 0);
