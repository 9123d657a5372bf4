// Number formatting. A figure that a limit constrains is rounded away from that limit's feasible side,
// so a model always satisfies limits that are copied from its displayed figures.

const SIGNIFICANT_DIGITS = 3;
const SCORE_DECIMALS = 4;
const RATE_DECIMALS = 3;

// Return the smallest multiple of 10^-decimals that is at least `value`. `decimals` may be negative.
function roundUpToDecimals(value, decimals) {
  const multiple = Math.round(value * 10 ** decimals);
  const nearest = Number(`${multiple}e${-decimals}`);
  return nearest >= value ? nearest : Number(`${multiple + 1}e${-decimals}`);
}

const roundDownToDecimals = (value, decimals) => 0 - roundUpToDecimals(-value, decimals);
const countDecimals = (value, digits) => digits - 1 - Number(value.toExponential().split("e")[1]);
const roundUpCost = (value) => roundUpToDecimals(value, countDecimals(value, SIGNIFICANT_DIGITS));

// Wrap `format` so that it returns a dash for a missing value.
const withPlaceholder = (format) => (value) => (value == null || Number.isNaN(value) ? "–" : format(value));
const formatSign = (value) => (value < 0 ? "−" : "+");
const formatSignificant = (value) => value.toFixed(Math.max(0, countDecimals(value, SIGNIFICANT_DIGITS)));
const formatCost = withPlaceholder((value) => formatSignificant(roundUpCost(value)));
const formatScore = withPlaceholder((value) => value.toFixed(SCORE_DECIMALS));
const formatDrop = withPlaceholder((value) => formatScore(roundUpToDecimals(value, SCORE_DECIMALS)).replace("-", "−"));
const formatRate = withPlaceholder((value) => roundDownToDecimals(value, RATE_DECIMALS).toFixed(RATE_DECIMALS));
const formatSpeedup = withPlaceholder((value) => `${value.toFixed(2)}×`);
const formatPercent = withPlaceholder((value) => `${(100 * value).toFixed(0)}%`);
const formatSetting = withPlaceholder((value) => String(typeof value === "number" ? Number(value.toPrecision(4)) : value));

function formatChange(value, decimals = SCORE_DECIMALS) {
  if (value == null || Number.isNaN(value)) return "–";
  const rounded = Number(value.toFixed(decimals));
  return formatSign(rounded) + Math.abs(rounded).toFixed(decimals);
}

const formatRelativeChange = withPlaceholder((value) => (value ? formatSign(value) + formatPercent(Math.abs(value)) : "–"));

// Format `map_drop` as a change in score, which has the opposite sign.
const formatDropAsChange = withPlaceholder((value) => formatChange(-roundUpToDecimals(value, SCORE_DECIMALS)));

const formatCount = withPlaceholder((value) => {
  const count = roundUpCost(value);
  return count >= 1e6 ? `${formatSignificant(count / 1e6)} M` : `${formatSignificant(count / 1e3)} k`;
});

// Parse a number as this page or the command line displays it: `0.02`, `0,02`, `59.1 k`, `3,080,000` or `90%`.
// Return NaN for any other text.
function parseNumber(text, { isCount }) {
  let digits = text.replaceAll(/\s/g, "").toLowerCase();
  const hasThousandsSeparators = isCount && /^\d{1,3}(,\d{3})+$/.test(digits);
  digits = digits.replaceAll(",", hasThousandsSeparators ? "" : ".");
  const match = /^(\d+\.?\d*|\.\d+)(?:e([+-]?\d+))?([km%]?)$/.exec(digits);
  if (!match) return NaN;
  const [, mantissa, exponent = 0, suffix] = match;
  const suffixExponents = isCount ? { "": 0, k: 3, m: 6 } : { "": 0, "%": -2 };
  return Number(`${mantissa}e${Number(exponent) + suffixExponents[suffix]}`);
}
