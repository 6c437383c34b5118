//! `testbed ip`.

use anyhow::Result;

use crate::context::Context;
use crate::ui;

#[derive(clap::Args)]
pub struct Args {
    /// A box's id, or a prefix that only one box has
    #[arg(value_name = "BOX")]
    name: String,
}

pub async fn run(context: &Context, args: Args) -> Result<u8> {
    ui::print(context.fleet().await?.find_box(&args.name).await?.address.ip());
    Ok(0)
}
