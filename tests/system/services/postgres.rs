use super::{PRINT_SANDBOX, wait_until_gone, world_with_postgres};
use crate::support::{World, lab};

#[test]
#[ignore = "needs Docker: cargo xtask test-full"]
fn each_job_has_a_ready_postgres_of_its_own_in_memory() {
    let world = world_with_postgres("");
    let script = format!(
        r#"set -e; {PRINT_SANDBOX}
        psql -qc 'create table mine (n int); insert into mine values (7)'
        env -i psql "$DATABASE_URL" -Atc 'select n from mine'
        env -i psql -Atc 'select 1' \
          "postgres://$ENCORE_SQLDB_USER:$ENCORE_SQLDB_PASSWORD@$ENCORE_SQLDB_HOST/$ENCORE_SQLDB_DATABASE"
        psql -qAt -c 'create table kind (t text)' -c "copy kind from program 'stat -f -c %T .'" -c 'table kind'"#
    );
    for _ in 0..2 {
        let printed = world.shell(&["--image", lab::JOB, "--postgres"], &script).output().ok();
        let (sandbox, answers) = printed.split_once('\n').unwrap();
        assert_eq!(answers, "7\n1\ntmpfs\n");
        wait_until_gone(&world, sandbox);
    }
}

#[test]
fn a_job_on_the_host_is_told_to_name_an_image() {
    let world = World::new();
    for flag in ["--postgres", "--docker"] {
        let ran = world.shell(&[flag], "echo ran").output();
        assert_eq!(ran.exits(125).says("name an image with --image").stdout, "");
    }
}
