//! A lock for each key, which exists only while someone holds it or waits for it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tokio::sync::Mutex;

#[derive(Default)]
pub struct Turns(parking_lot::Mutex<HashMap<String, Weak<Mutex<()>>>>);

impl Turns {
    pub fn of(&self, key: &str) -> Arc<Mutex<()>> {
        let mut turns = self.0.lock();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(key).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(key.to_owned(), Arc::downgrade(&turn));
        turn
    }
}
