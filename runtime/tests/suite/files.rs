use std::path::Path;
use std::process::Command;

use lamellae::array::Layout;
use lamellae::grid::GridLayout;
use lamellae::{Builder, Error, Result, World};

use crate::harness::{be_a_pe, command, is_job, job, observe};
use crate::launcher::finish;
use crate::portable::files::Folder;

/// Has PE 0 run a command in `folder`.
fn run(world: &World, folder: &Path, words: &[&str]) -> Result<()> {
    world.barrier()?;
    assert!(
        world.my_pe() > 0 || Command::new(words[0]).args(&words[1..]).current_dir(folder).status().unwrap().success()
    );
    world.barrier()
}

#[test]
#[ignore = "it needs NumPy"]
fn numpy_reads_our_files_and_we_read_its() {
    job(|world| {
        let folder = Folder::new(world)?;
        let numpy =
            |script| run(world, &folder.1, &["/usr/bin/python3", "-c", &format!("import numpy as np\n{script}")]);
        numpy("a = np.arange(105.).reshape(3, 5, 7)
for name, b in dict(c=a, big=a.astype('>f8'), f=np.asfortranarray(a), both=np.asfortranarray(a).astype('>f8')).items(): np.save(name, b)
for v in 2, 3: np.lib.format.write_array(open(f'v{v}.npy', 'wb'), a, (v, 0))
for name, t in dict(half='f2', bool='?', text='U3', object='O', record='f8,i4', time='m8[s]').items(): np.save(name, np.zeros(2, t))
np.save('scalar', np.uint8(7)); np.savez('zip', a)")?;
        for path in ["c", "big", "f", "both", "v2", "v3"].map(|name| folder.1.join(name).with_extension("npy")) {
            let all = || (0..105).map(f64::from);
            assert!(world.load_npy::<f64>(&path, Layout::Block)?.to_vec()?.into_iter().eq(all()), "{path:?}");
            assert!(
                world.load_npy_grid::<f64, 3>(&path, |it| it)?.get([0..3, 0..5, 0..7])?.into_iter().eq(all()),
                "{path:?}"
            );
            assert_error!(world.load_npy::<i64>(&path, Layout::Block), Error::File { .. }, "holds `f64`", "not `i64`");
        }
        for name in ["half", "bool", "text", "object", "record", "time"] {
            assert_error!(
                world.load_npy::<f64>(folder.1.join(name).with_extension("npy"), Layout::Block),
                Error::File { .. },
                "astype"
            );
        }
        assert_error!(world.load_npy::<f64>(folder.1.join("zip.npz"), Layout::Block), Error::File { .. }, "unzip");
        let scalar = world.load_npy::<u8>(folder.1.join("scalar.npy"), Layout::Block)?;
        scalar.save_npy(folder.1.join("byte.npy"))?;
        let grid = world.grid::<f32, 2>(GridLayout::new([500, 301]).ghosts(1))?;
        grid.for_each_mut(|[row, column], cell| *cell = (301 * row + column) as f32)?;
        grid.save_npy(folder.1.join("grid.npy"))?;
        numpy("b, g = np.load('byte.npy'), np.load('grid.npy', mmap_mode='r')
assert b.dtype == 'u1' and b.tolist() == [7] and g.dtype == 'f4' and np.array_equal(g, np.arange(150500).reshape(500, 301))")?;
        folder.remove()
    });
}

#[test]
#[ignore = "it mounts a small disk, so it needs a mount namespace of its own"]
fn a_full_disk_leaves_the_old_file() {
    job(|world| {
        let folder = Folder::new(world)?;
        run(world, Path::new("/"), &["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", folder.1.to_str().unwrap()])?;
        let (path, map) = (folder.save("old", "whole")?, world.distributed_map()?);
        map.batch_insert((0..99_999).map(|key| (key, key)))?;
        let array = world.array::<u8>(300_000, Layout::Block)?.save_npy(&path);
        let grid = world.grid::<u8, 2>(GridLayout::new([600, 600]))?.save_npy(&path);
        let last = if world.my_pe() + 1 == world.num_pes() { 300_000 } else { 1 };
        for outcome in [array, grid, map.save(&path), world.write_file(&path, vec![1; last])] {
            assert_error!(outcome, Error::File { .. }, "old: cannot write it: No space left");
        }
        assert_eq!((std::fs::read(&path).unwrap(), folder.names()), (b"whole".into(), vec!["old".into()]));
        run(world, Path::new("/"), &["umount", folder.1.to_str().unwrap()])?;
        folder.remove()
    });
}

#[test]
fn a_pe_that_is_killed_while_saving_leaves_the_old_file_and_no_other() {
    /// PE 1 dies when it comes to save one.
    #[derive(serde::Deserialize)]
    struct Fatal(usize);

    impl serde::Serialize for Fatal {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            if self.0 == 1 {
                rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
            }
            self.0.serialize(serializer)
        }
    }

    let job = observe(Builder::new(), 2, |world| {
        let (folder, map) = (Folder::new(world)?, world.distributed_map::<u32, Fatal>()?);
        map.batch_insert((0..99).map(|key| (key, Fatal(0)))).and(map.count())?;
        map.local().values_mut().for_each(|value| value.0 = world.my_pe());
        println!("in {}", folder.1.display());
        Ok(map.save(folder.save("old", "whole")?)?)
    });
    let folder = Path::new(job.stdout.lines().find_map(|line| line.strip_prefix("in ")).unwrap());
    assert!(job.stderr.contains("SIGKILL"), "{job:?}");
    assert_eq!((std::fs::read(folder.join("old")).unwrap(), folder.read_dir().unwrap().count()), (b"whole".into(), 1));
    std::fs::remove_dir_all(folder).unwrap();
}

#[test]
fn a_pipe_is_read_in_bounded_memory_and_standard_output_written_in_order() {
    let program = |world: &World| {
        let (mut sum, before) = (0, crate::host::resident_kib());
        world
            .open_files(["-"])?
            .skip_while(|line| Ok(line == b"title"))?
            .lines(|line| Ok(line.trim().parse().map(|it: u64| sum += it)?))?;
        assert!(crate::host::resident_kib() < before + (16 << 10));
        anyhow::Ok(
            world
                .write_file("/dev/stdout", format!("<{} {}>", world.my_pe(), world.all_reduce(sum, lamellae::Sum)?))?,
        )
    };
    if is_job() {
        be_a_pe(Builder::new(), program);
    }
    let input = format!("title\n{}", format!("{:999}\n", 1).repeat(100_000));
    let job = finish(command(&program, 3).spawn().unwrap(), input.as_bytes());
    assert!(job.status.success() && job.stdout.contains("<0 100000><1 100000><2 100000>"), "{job:?}");
}

#[test]
fn standard_streams_that_are_files_keep_what_they_have() {
    if is_job() {
        let program = |world: &World| {
            println!("before");
            ["-", "/dev/stdout", "/dev/stderr", "/proc/self/fd/2"]
                .iter()
                .try_for_each(|path| world.write_file(path, "x\n"))?;
            assert_error!(world.array::<u8>(1, Layout::Block)?.save_npy("/dev/stdout"), Error::File { .. }, "ordinary");
            println!("after");
            anyhow::Ok(())
        };
        return lamellae::run(program).unwrap();
    }
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("streams-{}", std::process::id()));
    let (log, mut job) = (std::fs::File::create(&path).unwrap(), Command::new(std::env::current_exe().unwrap()));
    job.args(["standard_streams_that_are_files", "--nocapture"]).env("TEST_IS_JOB", "1").env_remove("LAMELLAE_BACKEND");
    assert!(job.stdout(log.try_clone().unwrap()).stderr(log).status().unwrap().success());
    assert!(std::fs::read_to_string(&path).unwrap().contains("before\nx\nx\nx\nx\nafter\n"));
    std::fs::remove_file(path).unwrap();
}
