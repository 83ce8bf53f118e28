// What wasm/src/bin/pdf.rs exports. `scripts/web` builds pdf-module.js and its wasm file.

export default function init(): Promise<unknown>;
export function pdfText(bytes: Uint8Array): string;
export function damaged(): string;
