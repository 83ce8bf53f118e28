//! Asks a browser for what wgpu does not pass on.

use std::cell::Cell;
use std::rc::Rc;

use js_sys::{Object, Promise, Reflect};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(extends = Object)]
    type Device;

    #[wasm_bindgen(method, js_name = createComputePipelineAsync)]
    fn create_compute_pipeline_async(this: &Device, descriptor: &JsValue) -> Promise;
}

/// Returns the pipeline that `create` would, or the browser's reason for rejecting it.
///
/// wgpu calls only `createComputePipeline`, which compiles one shader after the other and holds up all other work of
/// the device. Nor can wgpu wrap a pipeline that it did not create. So `create` runs twice against a stand-in for that
/// method: first to learn the descriptor, and then to receive what `createComputePipelineAsync` has made of it.
pub(super) async fn create_asynchronously(
    device: &wgpu::Device,
    create: impl Fn() -> wgpu::ComputePipeline,
) -> Result<wgpu::ComputePipeline, String> {
    let Some(device) = device.as_webgpu() else { return Ok(create()) };
    let device: &Device = device.unchecked_ref();
    let (_, descriptor) = intercept(device, Object::new().into(), &create);
    match JsFuture::from(device.create_compute_pipeline_async(&descriptor)).await {
        Ok(pipeline) => Ok(intercept(device, pipeline, &create).0),
        Err(rejection) => Err(rejection.unchecked_into::<js_sys::Error>().message().into()),
    }
}

/// Runs `create` while the device's `createComputePipeline` only returns `answer`. Also returns that method's argument.
fn intercept<T>(device: &Device, answer: JsValue, create: impl FnOnce() -> T) -> (T, JsValue) {
    let argument = Rc::new(Cell::new(JsValue::UNDEFINED));
    let received = argument.clone();
    let stand_in = Closure::<dyn Fn(JsValue) -> JsValue>::new(move |descriptor| {
        received.set(descriptor);
        answer.clone()
    });
    // The real method is on the prototype, so a property of this one device hides it until that is deleted.
    let method = JsValue::from("createComputePipeline");
    Reflect::set(device, &method, stand_in.as_ref()).unwrap_throw();
    let created = create();
    Reflect::delete_property(device.unchecked_ref::<Object>(), &method).unwrap_throw();
    (created, argument.replace(JsValue::UNDEFINED))
}
