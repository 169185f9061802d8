//! `collect` compiles a sort for each type of B-tree, which adds up in a program whose size counts.

pub fn tree<T, Tree: Default + Extend<T>>(items: impl IntoIterator<Item = T>) -> Tree {
    let mut tree = Tree::default();
    tree.extend(items);
    tree
}
