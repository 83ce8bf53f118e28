import js from "@eslint/js";

export default [
  // scripts/web writes these.
  { ignores: ["web/package/src/bindings.js", "web/**/*-module.js", "web/page/katex", "web/site-files.js"] },
  js.configs.recommended,
  // tsc knows each environment's globals, and reports undefined names itself.
  { rules: { "no-undef": "off", eqeqeq: "error", "no-var": "error", "prefer-const": "error" } },
];
