pub mod crash;
pub mod disk;
pub mod health;
pub mod layers;
pub mod sandbox;
pub mod secrets;
pub mod services;
