// Numbers, sizes and times as text. Each gives null for a value that is missing.

const optional = (format) => (value) => (value == null ? null : format(value));
const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const METRICS = {
  mean_iou: "mean IoU",
  iou: "IoU",
  dice: "Dice",
  mean_dice: "mean Dice",
  case_dice: "Dice by case",
  mean_f1: "mean F1",
  f1: "F1",
  mae: "MAE",
  top5_accuracy: "top-5 accuracy",
  psnr: "PSNR",
  ssim: "SSIM",
  abs_rel: "AbsRel",
  rmse: "RMSE",
  delta1: "δ1",
};

export const figure = optional((value) =>
  value && Math.abs(value) < 1e-3 ? value.toExponential(1) : String(Number(value.toPrecision(4))),
);
export const count = optional((value) => value.toLocaleString("en"));
export const percent = optional((share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${(share * 100).toFixed(1)}%`));
export const moment = optional((seconds) => DATE.format(seconds * 1000));

export const size = optional((bytes) => {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
});

export const duration = optional((seconds) => {
  if (seconds < 1) return `${Number((seconds * 1000).toPrecision(2))} ms`;
  if (seconds < 60) return `${Number(seconds.toPrecision(2))} s`;
  const minutes = Math.floor(seconds / 60);
  return minutes < 60
    ? `${minutes} min ${Math.floor(seconds % 60)} s`
    : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
});

export const metricName = (name) => METRICS[name] ?? name.replaceAll("_", " ");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** As one word of a shell's command. */
export const quoted = (word) => (/^[\w@.,:/=+-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`);
