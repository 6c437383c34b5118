//! The groups of local mode, in which a box is an agent process with a folder.
//!
//! The folders are the whole state: `boxes/heavy-0` is a place for a box, and it is taken while it
//! holds an `id`. A retired box leaves its caches to the next one there; a terminated box does not.

use std::fs;
use std::path::PathBuf;
use std::process::Child;

use anyhow::{Context, Result};
use futures::future::BoxFuture;
use rustix::process::Signal;
use testbed_agent::PidFile;
use testbed_functions::groups::{GroupView, Groups, Terminated};
use testbed_protocol::BoxId;
use testbed_protocol::api::Group;
use tokio::sync::Mutex;

use super::folder::Folder;
use super::process;
use super::settings::{Settings, UpArgs};

pub const GROUPS: [Group; 2] = [Group::Heavy, Group::Light];

pub struct Place {
    group: Group,
    path: PathBuf,
    pub id: BoxId,
}

/// The places that are taken.
pub fn places(folder: &Folder) -> Result<Vec<Place>> {
    fs::create_dir_all(folder.join("boxes"))?;
    let mut places = Vec::new();
    for entry in fs::read_dir(folder.join("boxes"))? {
        let path = entry?.path();
        let id = fs::read_to_string(path.join("id")).ok().and_then(|id| id.parse::<BoxId>().ok());
        let Some(id) = id else { continue };
        let group = GROUPS.into_iter().find(|group| id.as_str().starts_with(&group.to_string()));
        places.extend(group.map(|group| Place { group, path, id }));
    }
    Ok(places)
}

impl Place {
    fn take(folder: &Folder, group: Group) -> Result<Self> {
        let mut paths = (0..).map(|index| folder.join(&format!("boxes/{group}-{index}")));
        let path = paths.find(|path| !path.join("id").exists()).expect("the range is endless");
        let id: BoxId = format!("{group}-{:06x}", fastrand::u32(..1 << 24)).parse()?;
        fs::create_dir_all(&path)?;
        fs::write(path.join("id"), id.as_str())?;
        Ok(Self { group, path, id })
    }

    fn state(&self) -> PathBuf {
        self.path.join("state")
    }

    fn pid_file(&self) -> PathBuf {
        self.state().join(testbed_agent::PID_FILE)
    }

    /// The folder of its workspaces and caches, which is a link if they are on a volume.
    fn data(&self) -> PathBuf {
        let data = self.path.join("data");
        fs::read_link(&data).unwrap_or(data)
    }

    /// Ends the box and its jobs, and keeps its caches.
    pub async fn retire(&self, folder: &Folder) -> Result<()> {
        process::stop(&self.pid_file(), Signal::INT).await?;
        testbed_agent::purge(&self.id, &self.data(), &folder.socket()).await?;
        testbed_agent::remove_tree(&self.state()).await?;
        Ok(fs::remove_file(self.path.join("id"))?)
    }
}

pub struct Boxes {
    pub folder: Folder,
    pub flags: UpArgs,
    pub settings: Settings,
    /// The agents that this daemon started. The lock makes one change at a time.
    pub children: Mutex<Vec<(BoxId, Child)>>,
}

impl Boxes {
    /// Does the work of Auto Scaling and systemd: keeps each group at its minimum, and agents running.
    pub async fn tend(&self) -> Result<()> {
        for group in GROUPS {
            self.grow(group, self.flags.bounds(group).min).await?;
        }
        Ok(())
    }

    /// What a box that is started now reports as its AMI.
    pub fn ami(&self) -> String {
        let image = self.flags.image.iter().map(|image| format!(" with {image}"));
        self.settings.ami.clone() + &image.collect::<String>()
    }

    fn start_agent(&self, place: &Place) -> Result<Child> {
        let settings = &self.settings;
        let mut agent = process::command(&self.folder, &place.path.join("agent.log"))?;
        agent.args(["agent", "run", "--listen=127.0.0.1:0", "--box-id", place.id.as_str()]);
        match &settings.volume {
            Some(volume) if !place.data().exists() => {
                let data = volume.join(place.id.as_str());
                fs::create_dir_all(&data)?;
                // The link outlives a volume that was emptied.
                fs::remove_file(place.path.join("data")).ok();
                std::os::unix::fs::symlink(data, place.path.join("data"))?;
            }
            Some(_) => {}
            None => drop(agent.arg(format!("--budget={}", settings.budget_mib << 20))),
        }
        agent.arg("--data").arg(place.data()).arg("--state").arg(place.state());
        agent.arg("--socket").arg(self.folder.socket()).arg(format!("--ami={}", self.ami()));
        // These variables are for a box's systemd unit, and must not come in from the user's shell.
        agent.env_remove("TESTBED_IMAGE").env_remove("TESTBED_POSTGRES_IMAGE");
        agent.args(self.flags.image.iter().map(|image| format!("--image={image}")));
        agent.args(settings.postgres_image.iter().map(|image| format!("--postgres-image={image}")));
        agent.arg(format!("--reattach={}ms", settings.reattach.as_millis()));
        agent.args(settings.blocked.iter().map(|address| format!("--block={address}")));
        agent.spawn().context("cannot start an agent")
    }

    fn members(&self, group: Group) -> Result<Vec<Place>> {
        Ok(places(&self.folder)?.into_iter().filter(|place| place.group == group).collect())
    }
}

impl Groups for Boxes {
    fn describe(&self) -> BoxFuture<'_, Result<Vec<GroupView>>> {
        let view = |group| {
            let live: Vec<_> = self.members(group)?.into_iter().map(|place| place.id).collect();
            let (bounds, desired) = (self.flags.bounds(group), live.len() as u32);
            Ok(GroupView {
                group,
                min: bounds.min,
                max: bounds.max,
                desired,
                live,
                leaving: Vec::new(),
            })
        };
        Box::pin(async move { GROUPS.into_iter().map(view).collect() })
    }

    fn image(&self) -> BoxFuture<'_, Result<Option<String>>> {
        Box::pin(async { Ok(Some(self.ami())) })
    }

    fn grow(&self, group: Group, desired: u32) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let mut children = self.children.lock().await;
            children.retain_mut(|(_, child)| matches!(child.try_wait(), Ok(None)));
            let mut members = self.members(group)?;
            while members.len() < desired as usize {
                members.push(Place::take(&self.folder, group)?);
            }
            for place in members {
                let starting = children.iter().any(|(id, _)| *id == place.id);
                if !starting && PidFile::holder(&place.pid_file()).is_none() {
                    children.push((place.id.clone(), self.start_agent(&place)?));
                }
            }
            Ok(())
        })
    }

    fn terminate<'a>(&'a self, id: &'a BoxId, shrink: bool) -> BoxFuture<'a, Result<Terminated>> {
        Box::pin(async move {
            let turn = self.children.lock().await;
            let Some(place) = places(&self.folder)?.into_iter().find(|place| place.id == *id)
            else {
                return Ok(Terminated::Yes);
            };
            let count = self.members(place.group)?.len() as u32;
            if shrink && count <= self.flags.bounds(place.group).min {
                return Ok(Terminated::AtMinimum);
            }
            // As abrupt as the end of an instance.
            process::stop(&place.pid_file(), Signal::KILL).await?;
            place.retire(&self.folder).await?;
            testbed_agent::remove_tree(&place.data()).await?;
            testbed_agent::remove_tree(&place.path).await?;
            drop(turn);
            self.grow(place.group, count - u32::from(shrink)).await?;
            Ok(Terminated::Yes)
        })
    }
}
