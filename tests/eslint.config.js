import js from "@eslint/js";

export default [
  js.configs.recommended,
  // tsc knows each environment's globals, and reports undefined names itself.
  { rules: { "no-undef": "off", eqeqeq: "error", "no-var": "error", "prefer-const": "error" } },
];
