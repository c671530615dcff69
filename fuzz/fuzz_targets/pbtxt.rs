//! Any bytes are refused as a config, or else can be edited into one that reads back as intended.
#![no_main]

use triton_provisioner::triton::config::Config;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(config) = Config::parse(bytes.to_vec()) {
        let edited = Config::parse(config.edited(Some(7), Some("a.plan"))).unwrap();
        assert_eq!((edited.max_batch_size(), edited.plan_file()), (7, "a.plan"));
    }
});
